"""The digits search, with a worker killed and a paused trial's checkpoint corrupted on the way."""

import shutil
import subprocess
import sys
from pathlib import Path

import digits
import psutil
import ray
from ray import tune

FOLDER = Path("runs/demo").resolve()


class Faults(tune.Callback):
    def __init__(self):
        self.killed = self.corrupted = None

    def on_trial_result(self, iteration, trials, trial, result, **info):
        if self.corrupted and not self.killed and result["training_iteration"] == 5:
            psutil.Process(result["pid"]).kill()
            self.killed = trial
            print(f"\n*** Killed the worker of trial {trial.trial_id} at iteration 5.")

    def on_trial_start(self, iteration, trials, trial, **info):
        if trial.checkpoint and not self.corrupted:  # it was paused, and is about to be restored
            file = max(Path(trial.checkpoint.path).rglob("*.safetensors"), key=lambda f: f.stat().st_size)
            data = bytearray(file.read_bytes())
            data[-1] ^= 0xFF
            file.write_bytes(data)
            self.corrupted = trial
            print(f"\n*** Flipped a byte in the checkpoint of paused trial {trial.trial_id}.")


def equals_undisturbed(trial, analysis):
    rows, alone = analysis.trial_dataframes[trial.trial_id], digits.Digits(dict(trial.config))
    right = {i + 1: alone.train() for i in range(rows.training_iteration.max())}
    pairs = [(row, right[row.training_iteration]) for row in rows.itertuples()]
    return all((row.loss, row.accuracy) == (alone["loss"], alone["accuracy"]) for row, alone in pairs)


def main():
    shutil.rmtree(FOLDER, ignore_errors=True)
    ray.cloudpickle.register_pickle_by_value(digits)
    digits.torch.set_num_threads(1)  # as in a worker, since sums depend on it in the last bit
    ray.init(num_cpus=2, include_dashboard=False)
    analysis = digits.search(storage_path=str(FOLDER), callbacks=[faults := Faults()], verbose=0)
    ray.shutdown()
    if not (faults.killed and faults.corrupted):
        sys.exit("A fault did not fire.")

    best = analysis.best_trial
    print(f"\nBest configuration: {best.config}\nAccuracy: {best.last_result['accuracy']:.4f}\n")
    for role, trial in (
        ("winner", best),
        ("killed trial", faults.killed),
        ("corrupted trial", faults.corrupted),
    ):
        if not equals_undisturbed(trial, analysis):
            sys.exit(f"The {role}'s numbers differ from an undisturbed run's.")
        print(f"The {role}'s numbers equal an undisturbed run's, bit for bit.")

    print("\n$ python -m tune_resume audit runs/demo/digits", flush=True)
    sys.exit(subprocess.call([sys.executable, "-m", "tune_resume", "audit", FOLDER / "digits"]))


if __name__ == "__main__":
    main()
