import logging

import pytest


@pytest.fixture
def warned(caplog):
    """Returns the warnings that were logged since its last call, as one text."""

    def take():
        messages = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
        caplog.clear()
        return "\n".join(messages)

    return take


@pytest.fixture
def storage(tmp_path, monkeypatch):
    """Makes what a Tune worker gives a trainable, so that it runs in a trial's folder."""
    from ray.train._internal.storage import StorageContext  # here, since the tests of `Loop` need no Ray

    monkeypatch.setenv("RAY_CHDIR_TO_TRIAL_DIR", "0")
    monkeypatch.setattr(
        "ray.train._internal.storage._get_ray_train_session_dir", lambda: str(tmp_path / "ray")
    )
    return lambda name="a": StorageContext(tmp_path, "exp", trial_dir_name=name)
