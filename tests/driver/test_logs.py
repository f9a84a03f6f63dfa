"""What reaches Ray's real loggers, and what a resume adds to their files."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from ray import tune
from ray.tune.callback import CallbackList
from ray.tune.logger import JsonLoggerCallback, TBXLoggerCallback

from tests.driver.event_files import curve_in
from tune_resume.storage.path import StoragePath
from tune_resume.tune.driver.callbacks import FilteredCallbacks, with_json_logger
from tune_resume.tune.driver.tensorboard import complete_curves
from tune_resume.tune.private.globs import escape_folder_names

pytestmark = pytest.mark.slow


@dataclass(frozen=True)
class LoggedTrial:
    """As much of a trial as a logger looks at."""

    local_path: str
    trial_id = "a"
    checkpoint = None
    config = evaluated_params = {"rate": 0.1}  # noqa: RUF012

    def init_local_path(self):
        Path(self.local_path).mkdir(exist_ok=True)


class Listener(tune.Callback):
    def __init__(self):
        self.heard = []

    def on_trial_result(self, result, **_):
        self.heard.append(result["training_iteration"])

    def get_state(self):
        return {"heard": self.heard}

    def set_state(self, state):
        self.heard = state["heard"]


def test_a_result_reads_back_from_the_log_as_ray_keeps_it(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS", "1")
    torch = pytest.importorskip("torch")
    loss = torch.ones(1, requires_grad=True).sum() / 2
    result = {"loss": loss, "val": {"a": np.array([0.25]), "b": [loss, np.int64(2)]}, "c": torch.ones(2)}
    callbacks, trial = FilteredCallbacks(with_json_logger([]), lambda *_: True), LoggedTrial(str(tmp_path))
    trial.init_local_path()
    callbacks.on_trial_result(iteration=0, trials=[], trial=trial, result=result)
    callbacks.on_trial_complete(iteration=0, trials=[], trial=trial)
    plain = {"loss": 0.5, "val": {"a": 0.25, "b": [0.5, 2]}, "c": [1.0, 1.0]}
    assert repr(json.loads((tmp_path / "result.json").read_text())) == repr(result) == repr(plain)


def test_only_loggers_are_spared_a_repeat_and_a_quick_restart_overwrites_no_curve(tmp_path):
    listener, answers = Listener(), iter([True, True, False, True])
    callbacks = FilteredCallbacks(
        with_json_logger([JsonLoggerCallback(), TBXLoggerCallback(), listener]), lambda *_: next(answers)
    )
    call = {"iteration": 0, "trials": [], "trial": LoggedTrial(str(tmp_path))}
    for iteration in (1, 2, 2, 3):
        callbacks.on_trial_start(**call)
        callbacks.on_trial_result(result={"training_iteration": iteration, "loss": 1.0}, **call)
    callbacks.on_trial_complete(**call)
    assert listener.heard == [1, 2, 2, 3]
    assert [step for step, _ in curve_in(tmp_path, "loss")] == [1, 2, 3]
    assert len((tmp_path / "result.json").read_text().splitlines()) == 3


@pytest.mark.parametrize("share_kept", [None, 0, 0.2, 0.33, 0.5, 1])
def test_a_curve_is_whole_wherever_its_file_was_cut(tmp_path, share_kept):
    rows = [{"training_iteration": n, "timesteps_total": 10 * n, "val loss": n, "b": -n} for n in range(1, 9)]
    stored, staging = tmp_path / "stored", tmp_path / "staging"
    logger, before = TBXLoggerCallback(), LoggedTrial(str(stored))
    for row in rows:
        logger.log_trial_result(0, before, row)
    logger.log_trial_end(before)
    [file] = stored.iterdir()
    shutil.copytree(stored, staging)
    if share_kept is None:
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[: int(share_kept * file.stat().st_size)])
    for _ in range(2):  # a second resume adds nothing
        complete_curves(LoggedTrial(str(staging)), StoragePath.at(stored), rows)
        for added in staging.glob("*.resumed"):
            shutil.move(added, stored)
    assert curve_in(stored, "val_loss") == [(10 * n, n) for n in range(1, 9)]
    assert curve_in(stored, "b") == [(10 * n, -n) for n in range(1, 9)]


def test_a_callbacks_state_is_found_in_a_folder_with_brackets(tmp_path):
    (folder := tmp_path / "mlp[64, 64]").mkdir()
    before, after = Listener(), Listener()
    before.heard = [1]
    CallbackList([before]).save_to_dir(str(folder))
    escape_folder_names()
    assert CallbackList([after]).can_restore(str(folder))
    CallbackList([after]).restore_from_dir(str(folder))
    assert after.heard == [1]
