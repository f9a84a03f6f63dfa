"""Optuna with TPE, its Hyperband pruner and journal storage, in two processes. Arguments: FOLDER SEED.

Journal storage has no heartbeat, so the script itself queues the trials that a kill cut short.
They go on from a checkpoint of their last step.
"""

import multiprocessing
import pickle
import sys
from functools import partial
from pathlib import Path

import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileSymlinkLock
from optuna.trial import TrialState

from benchmarks.peers.digits import MAX_T, RANGES, REDUCTION_FACTOR, WORKERS, Training


def open_study(folder, seed):
    journal = str(folder / "journal.log")
    # A kill can leave the lock behind, and by default it is then held for 30 s.
    backend = JournalFileBackend(journal, JournalFileSymlinkLock(journal, grace_period=3))
    return optuna.create_study(
        study_name="digits",
        storage=optuna.storages.JournalStorage(backend),
        load_if_exists=True,
        sampler=optuna.samplers.TPESampler(seed=seed),
        pruner=optuna.pruners.HyperbandPruner(1, MAX_T, REDUCTION_FACTOR),
    )


def objective(folder, trial):
    training = Training({name: trial.suggest_float(name, *RANGES[name], log=True) for name in RANGES})
    checkpoint = folder / f"{trial.user_attrs.get('first_number', trial.number)}.pickle"
    if checkpoint.exists():
        state, loss = pickle.loads(checkpoint.read_bytes())
        vars(training).update(state)
    while training.steps < MAX_T:
        loss = training.step()
        (unfinished := checkpoint.with_suffix(".new")).write_bytes(pickle.dumps((training.state(), loss)))
        unfinished.replace(checkpoint)
        trial.report(loss, training.steps)
        if trial.should_prune():
            raise optuna.TrialPruned
    return loss


def work(folder, seed):
    open_study(folder, seed).optimize(partial(objective, folder))


def search(folder, seed):
    study = open_study(folder, seed)
    for trial in study.get_trials(states=[TrialState.RUNNING]):
        study.tell(trial.number, state=TrialState.FAIL)
        study.enqueue_trial(trial.params, user_attrs={"first_number": trial.number, **trial.user_attrs})
    workers = [
        multiprocessing.Process(target=work, args=(folder, seed * WORKERS + number))
        for number in range(WORKERS)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


if __name__ == "__main__":
    search(Path(sys.argv[1]), int(sys.argv[2]))
