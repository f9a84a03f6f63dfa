import signal
from types import SimpleNamespace

import pytest

from tune_resume.tune.driver import sigterm
from tune_resume.tune.driver.environment import seconds_from_environment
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
    with SigtermHandler(grace_s=10) as handler:
        assert not handler.was_received
        signal.raise_signal(signal.SIGTERM)
        assert handler.was_received and not handler.grace_expired and calls == []
    with pytest.raises(SystemExit, match="143"):
        handler.exit()
    signal.raise_signal(signal.SIGTERM)
    assert calls == ["handled", "handled"]


def test_a_second_signal_does_not_extend_the_grace(calls, monkeypatch):
    with SigtermHandler(grace_s=50) as handler:
        for now, has_expired in ((0, False), (49, False), (51, True)):
            monkeypatch.setattr(sigterm, "time", SimpleNamespace(monotonic=lambda now=now: now))
            signal.raise_signal(signal.SIGTERM)
            assert handler.grace_expired is has_expired


@pytest.mark.parametrize("text", ["0", "-1", "nan", "1m", ""])
def test_a_grace_that_is_no_time_is_refused(text, monkeypatch):
    monkeypatch.setenv(sigterm.GRACE_VARIABLE, text)
    with pytest.raises(ValueError, match=f"TUNE_RESUME_GRACE_S is '{text}'; it must be a number of seconds"):
        seconds_from_environment(sigterm.GRACE_VARIABLE, 10)
