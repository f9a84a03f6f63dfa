import signal

import pytest

from tune_resume.tune.driver import sigterm
from tune_resume.tune.driver.sigterm import SigtermHandler


@pytest.fixture
def calls():
    """Of the user's own handler."""
    calls = []
    before = signal.signal(signal.SIGTERM, lambda *_: calls.append("handled"))
    yield calls
    signal.signal(signal.SIGTERM, before)
    SigtermHandler.note_users_handler()


def test_the_users_handler_runs_only_at_the_exit_and_is_put_back(calls):
    with SigtermHandler() as handler:
        assert not handler.was_received
        signal.raise_signal(signal.SIGTERM)
        assert handler.was_received and not handler.grace_expired and calls == []
    with pytest.raises(SystemExit, match="143"):
        handler.exit()
    signal.raise_signal(signal.SIGTERM)
    assert calls == ["handled", "handled"]


def test_a_second_signal_does_not_extend_the_grace(calls, monkeypatch):
    with SigtermHandler() as handler:
        for grace_s in (-1.0, 10.0):
            monkeypatch.setattr(sigterm, "SAVE_WITHIN_S", grace_s)
            signal.raise_signal(signal.SIGTERM)
            assert handler.grace_expired
