"""The same faults in the same nine-trial study, under stock Ray's BOHB and under this package.

Stock Ray gets a hand-written save, `reset_config`, `TuneBOHB`, a checkpoint at every step and five retries.
"""

import math
import signal
import sys
import tempfile
import time
from pathlib import Path

from ray.cluster_utils import Cluster

from benchmarks import rows
from tests.cluster.study import NINE_END_AT, Study
from tests.cluster.trainables import undisturbed

PATIENCE_S = (60, 30)  # for a search, and for a resume that has only a few instant steps left
EXIT_LIMIT_S = 20
DIES = {"q": 0, "iteration": 6, "die": True}
KILLS_DRIVER = {"q": 2, "iteration": 3, "sleep_first": 12}  # long enough for Ray's next snapshot
NAN_END_AT = {**NINE_END_AT, 0: 1, 1: 9, 3: 3}
FAULTS = {
    "None": {},
    "A worker is killed": {"faults": [DIES]},
    "The best trial's checkpoint is deleted": {"faults": [{**DIES, "damage": "delete"}]},
    "It is cut": {"faults": [{**DIES, "damage": "cut"}]},
    "One bit of it flips": {"faults": [{**DIES, "damage": "flip"}]},
    "It is replaced by a rival's": {"faults": [{**DIES, "damage": "rival"}]},
    "A trial reports NaN": {"results": [{"q": 0, "set": {"loss": math.nan}}], "end_at": NAN_END_AT},
    "The searcher is not TuneBOHB": {"searcher": None},
    "The driver gets SIGKILL, then resumes": {"faults": [{**KILLS_DRIVER, "driver": "SIGKILL"}]},
    "The driver gets SIGTERM, then resumes": {"faults": [{**KILLS_DRIVER, "driver": "SIGTERM", "sleep": 1}]},
}
STOCK = {"scheduler": "stock", "trainable": "Plain"}


def outcome(study):
    runs = 1 + any("driver" in fault for fault in study.plan["faults"])
    for run in range(runs):
        (driver := study.start(resume=bool(run))).join(PATIENCE_S[run])
        if driver.is_alive():
            return f"Hangs (given {PATIENCE_S[run]} s)"
    study.assert_faults_fired()
    if driver.exitcode:
        return "The search crashes"
    trials = study.ending["trials"]
    if lost := [trial for trial in trials if trial["status"] == "ERROR"]:
        return "The best trial is lost" if lost[0]["q"] == 0 else "A trial is lost"
    reached = sorted((trial["q"], trial["iteration"]) for trial in trials)
    if reached != sorted(study.plan.get("end_at", NINE_END_AT).items()):
        return "Wrong promotions, no error"
    numbered = [trial for trial in trials if not math.isnan(trial["loss"])]
    if any(trial["loss"] != undisturbed(trial["q"])[trial["iteration"] - 1] for trial in numbered):
        return "Wrong numbers, no error"
    return f"Right; steps redone: {len(study.redone)}"


def seconds_to_exit(cluster):
    with tempfile.TemporaryDirectory() as stage:
        fault = {"q": 0, "iteration": 2, "driver": "SIGTERM", "sleep": 100}
        Study(Path(stage), cluster.address, faults=[fault]).run(128 + signal.SIGTERM)
        return time.time() - Path(stage, "fired-0").stat().st_mtime


def run_study(cluster, plan):
    with tempfile.TemporaryDirectory() as stage:
        study = Study(Path(stage), cluster.address, **{"searcher": "bohb", "every": 1, **plan})
        try:
            return outcome(study)
        finally:
            study.close()


def main():
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 2, "include_dashboard": False})
    wrong = []
    for fault, plan in FAULTS.items():
        ours, stock = run_study(cluster, plan), run_study(cluster, {**STOCK, **plan})
        rows.record(fault, f"tune_resume: {ours}<br>Stock Ray: {stock}", "Right", ours.startswith("Right"))
        if not ours.startswith("Right"):
            wrong.append(fault)
    what = "The driver's exit after SIGTERM, in a step that outlasts the grace"
    rows.at_most(what, seconds_to_exit(cluster), EXIT_LIMIT_S, unit=" s")
    cluster.shutdown()
    if wrong:
        sys.exit(f"The search did not end right after: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
