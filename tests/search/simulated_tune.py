"""One driver of a simulated Ray Tune. It stands in for Ray and tune/driver, around the real coordinator.

It calls the coordinator in the order in which Ray's controller calls a scheduler and its callbacks. Nothing
here decides what a trial should do, or how to recover.
"""

import copy
from dataclasses import dataclass, field, replace

from tune_resume.search import tune_events as events
from tune_resume.search.journal import JournalContents
from tune_resume.search.saved_state import SavedSearcher
from tune_resume.search.trials import Decision, Status, TrialInfo


class DriverEnded(Exception):
    pass


@dataclass
class Storage:
    """What outlives a driver."""

    journal: JournalContents = field(default_factory=JournalContents)
    snapshot: tuple | None = None
    searcher: tuple | None = None
    scheduler: tuple | None = None
    logs: dict = field(default_factory=dict)  # folder -> rows
    checkpoints: dict = field(default_factory=dict)  # folder -> {name: iteration}


@dataclass
class RayTrial:
    id: str
    number: int
    status: Status = Status.PENDING
    last_result: dict = field(default_factory=dict)
    checkpoint: tuple | None = None  # Ray's newest, as (name, iteration)

    @property
    def is_finished(self):
        return self.status in (Status.TERMINATED, Status.ERROR)


@dataclass
class Worker:
    iteration: int
    redelivers: bool = False
    note: str = ""
    after_save: Decision | None = None  # set while it saves
    is_frozen: bool = False
    is_killed: bool = False


@dataclass
class Searcher:
    made: int = 0
    heard: list = field(default_factory=list)
    calls: list = field(default_factory=list)  # all that a model could depend on, in order

    def copy(self):
        return Searcher(self.made, list(self.heard), list(self.calls))


class Driver:
    def __init__(self, simulation, coordinator, inner):
        self.simulation, self.storage, self.dice = simulation, simulation.storage, simulation.dice
        self.coordinator, self.inner = coordinator, inner
        self.trials, self.workers, self.staged_logs = {}, {}, {}
        self.searcher, self.now = Searcher(), 0.0
        self.is_listening = self.has_failed_fast = self.wants_save = False

    def send(self, event):
        answer = None
        for command in self.coordinator.handle(event):
            self.simulation.before(command)
            outcome = getattr(self, type(command).__name__)(command)
            if isinstance(outcome, events.TuneEvent):
                outcome = self.send(outcome)
            answer = outcome or answer
        return answer

    def describe(self, trial):
        frequency = self.simulation.checkpoint_frequency
        return TrialInfo(trial.id, str(trial.number), trial.id, trial.status, trial.last_result, frequency)

    # Starting and resuming

    def start(self):
        if self.storage.snapshot is None:
            self.send(events.DriverStarted(self.storage.journal, asked_to_resume=True))
            self.is_listening = True
        else:
            self.resume()
            self.is_listening = True
            self.tick()

    def resume(self):
        trials, searcher, failed_fast = self.storage.snapshot
        self.searcher, retry = searcher.copy(), self.simulation.retry_errored
        for trial in self.dice.sample(trials, len(trials)):  # Ray adds them in another order
            trial = replace(trial)
            if trial.status is Status.ERROR and retry == "restart":
                trial = RayTrial(self.simulation.new_id(trial.number), trial.number)
            elif not trial.is_finished or (trial.status is Status.ERROR and retry):
                trial.status = Status.PENDING
            self.trials[trial.id] = trial
        described = [self.describe(trial) for trial in self.trials.values()]
        self.send(events.DriverResumed(self.storage.journal, described, bool(retry), failed_fast=failed_fast))

    # Ray's loop

    @property
    def searcher_finished(self):
        return self.searcher.made == self.simulation.num_samples

    @property
    def is_finished(self):
        has_more = not self.searcher_finished or self.coordinator.state.unfinished
        return not has_more and all(trial.is_finished for trial in self.trials.values())

    def with_status(self, status):
        return [trial for trial in self.trials.values() if trial.status is status]

    def tick(self):
        halted = self.has_failed_fast
        self.send(events.Tick(self.now, self.searcher_finished, halted, halted))

    def step(self):
        self.now += 0.1
        pending = self.with_status(Status.PENDING)
        while len(pending) < self.simulation.max_pending and (trial := self.send(events.SuggestionWanted())):
            self.trials[trial.id] = trial
            pending.append(trial)
            self.send(events.TrialAdded(self.describe(trial), replace(trial)))
        self.tick()
        if trial := self.send(events.TrialWanted()):
            self.set_status(trial, Status.PENDING)
        self.run_one_worker_event()
        if self.has_failed_fast:
            for trial in self.trials.values():
                if not trial.is_finished:
                    self.release(trial, Status.TERMINATED)
        if self.dice.random() < self.simulation.snapshot_rate:
            self.TakeSnapshot()
        self.tick()
        self.send(events.StepEnded())
        if self.has_failed_fast:
            self.TakeSnapshot()
            raise DriverEnded

    def run_one_worker_event(self):
        candidates = [self.trials[trial_id] for trial_id in self.workers]
        if len(candidates) < self.simulation.workers:
            candidates += self.with_status(Status.PENDING)[:1]
        if not candidates:
            return
        trial = self.dice.choice(candidates)
        if trial.id not in self.workers:
            self.start_worker(trial)
        elif self.workers[trial.id].is_killed or self.simulation.worker_dies(trial.number):
            self.fail(trial, worker_died=True)
        elif self.workers[trial.id].is_frozen:
            pass
        elif self.workers[trial.id].after_save:
            self.finish_save(trial)
        else:
            self.train(trial)

    def set_status(self, trial, status):
        trial.status = status
        if self.is_listening:
            self.send(events.StatusChanged(trial.id, status, trial.last_result))

    def release(self, trial, status):
        self.workers.pop(trial.id, None)
        self.set_status(trial, status)

    # Workers

    def start_worker(self, trial):
        """As a ResumableTrainable does, it trusts its folder over Ray's records."""
        self.send(events.TrialStarted(trial.id))
        self.set_status(trial, Status.RUNNING)
        self.staged_logs[trial.id] = list(self.storage.logs.get(trial.id, ()))  # as Ray's logger does
        stored, note = self.storage.checkpoints.setdefault(trial.id, {}), ""
        if stored and self.simulation.damages_checkpoint(trial.number):
            note = f"{stored.popitem()[0]} is damaged"
        name = max(stored, default=None) if self.simulation.programs[trial.number].restores else None
        is_unreported = name is not None and (trial.checkpoint is None or name > trial.checkpoint[0])
        self.workers[trial.id] = Worker(stored[name] if name else 0, is_unreported, note)

    def train(self, trial):
        worker = self.workers[trial.id]
        redelivered, worker.redelivers = worker.redelivers, False
        if not redelivered:
            worker.iteration += 1
            if self.simulation.step_raises(trial.number, worker.iteration):
                self.fail(trial, worker_died=False)
                return
        result = self.simulation.result_of(trial.number, worker.iteration)
        result.update(redelivered=redelivered, resume_note=worker.note)
        worker.note, self.wants_save = "", False
        if result["done"]:
            decision = Decision.STOP
            self.send(events.FinalResultReceived(trial.id, dict(result)))
        else:
            decision = self.send(events.ResultReceived(trial.id, dict(result)))
        result["done"] = decision is Decision.STOP
        if self.coordinator.history.should_log:
            self.staged_logs[trial.id].append(result)
        self.send(events.ResultLogged(trial.id))
        trial.last_result = result
        is_due = self.simulation.checkpoint_frequency and decision is not Decision.NOOP
        if self.wants_save or is_due or decision is Decision.PAUSE:
            worker.after_save = decision
        elif decision is Decision.STOP:
            self.release(trial, Status.TERMINATED)

    def finish_save(self, trial):
        worker = self.workers[trial.id]
        name = self.simulation.next_checkpoint_name()
        self.storage.checkpoints[trial.id][name] = worker.iteration
        self.send(events.CheckpointSaved(trial.id, name, worker.iteration))
        trial.checkpoint = name, worker.iteration
        decision, worker.after_save = worker.after_save, None
        if decision is not Decision.CONTINUE:
            self.release(trial, Status.PAUSED if decision is Decision.PAUSE else Status.TERMINATED)

    def fail(self, trial, worker_died):
        """With `max_failures=0`."""
        is_uncounted = self.send(events.TrialFailed(trial.id, "a planted fault", worker_died))
        self.release(trial, Status.ERROR)
        if is_uncounted:
            self.set_status(trial, Status.PENDING)
            self.send(events.TrialRetried(trial.id))
        else:
            self.has_failed_fast = bool(self.simulation.retry_errored)

    # Commands, each under its own name

    def CheckLease(self, command):
        pass

    KeepIdleWorkers = RemoveSavedState = RaiseStop = ReopenInSearcher = CheckLease

    def Decide(self, command):
        return command.decision

    def StartTrial(self, command):
        assert self.trials[command.trial_id].status is Status.PAUSED
        return self.trials[command.trial_id]

    def SaveTrial(self, command):
        self.wants_save = True

    def SetStatus(self, command):
        assert command.trial_id not in self.workers
        self.set_status(self.trials[command.trial_id], command.status)

    StopTrial = SetStatus

    def AddTrial(self, command):
        self.trials[command.trial_id] = replace(self.storage.searcher[2][command.trial_id])

    def RegisterCheckpoints(self, command):
        for checkpoint in command.iterations.items():
            self.trials[command.trial_id].checkpoint = checkpoint

    def ForgetMissingCheckpoints(self, command):
        trial = self.trials[command.trial_id]
        if trial.checkpoint and trial.checkpoint[0] not in self.storage.checkpoints[trial.id]:
            trial.checkpoint = None

    def Abort(self, command):
        raise command.error

    def Exit(self, command):
        self.send(events.SearchEnding(is_complete=False))
        raise DriverEnded

    EndLoop = Exit

    def RetryUncounted(self, command):
        return True

    def KillWorker(self, command):
        self.workers[command.trial_id].is_killed = True

    def AskSearcher(self, command):
        number = self.searcher.made
        if number == min(len(self.simulation.programs), self.simulation.num_samples):
            return events.NoSuggestion(self.now, self.searcher_finished)
        assert command.number in (0, number)
        self.searcher.calls.append(("suggest", number))
        self.searcher.made += 1
        return RayTrial(self.simulation.new_id(number), number)

    def TellSearcher(self, command):
        budget = command.result.get("hyperband_info", {}).get("budget")
        self.searcher.heard.append((command.searcher_id, command.result["training_iteration"], budget))
        self.note_call("result", command, budget)

    def note_call(self, name, command, budget=None):
        result = command.result and (
            command.result["training_iteration"],
            repr(float(command.result["score"])),
        )
        self.searcher.calls.append((name, int(command.searcher_id.partition("-")[0]), result, budget))

    def CompleteInSearcher(self, command):
        self.searcher.heard.append((command.searcher_id, "error" if command.result is None else "end", None))
        self.note_call("complete", command)

    def AddToScheduler(self, command):
        pass

    def AskScheduler(self, command):
        decision = self.inner.on_result(self, self.trials[command.trial_id], command.result)
        return events.SchedulerDecided(command.trial_id, command.result, decision, {})

    def AskSchedulerForTrial(self, command):
        return self.inner.choose(self)

    def CompleteInScheduler(self, command):
        self.inner.on_end(self.trials[command.trial_id])

    def TakeSnapshot(self, command=None):
        for trial_id in self.staged_logs:
            self.storage.logs[trial_id] = list(self.staged_logs[trial_id])
        trials = [replace(trial) for trial in self.trials.values()]
        self.storage.snapshot = trials, self.searcher.copy(), self.has_failed_fast
        self.send(events.SnapshotStored())

    def SaveSearcher(self, command):
        self.storage.searcher = (
            self.searcher.copy(),
            command.open_trials,
            command.new_trials,
            command.settings,
        )

    def LoadSearcher(self, command):
        if self.storage.searcher is None:
            return events.SearcherLoaded(None)
        searcher, open_trials, new_trials, settings = self.storage.searcher
        self.searcher = searcher.copy()
        return events.SearcherLoaded(
            SavedSearcher(dict(open_trials), [*map(self.describe, new_trials.values())], settings)
        )

    def PublishLogs(self, command):
        self.storage.logs[command.folder] = list(self.staged_logs.get(command.folder, ()))

    def ReadLogs(self, command):
        logs = {}
        for trial_id in command.trial_ids:
            trial, rows = self.trials[trial_id], self.storage.logs.get(trial_id, [])
            self.staged_logs[trial_id] = list(rows)
            keys = ("timestamp", "training_iteration")
            if rows and any(rows[-1][key] > trial.last_result.get(key, 0) for key in keys):
                trial.last_result = rows[-1]
            known = dict([trial.checkpoint]) if trial.checkpoint else {}
            stored = list(self.storage.checkpoints.get(trial_id, ()))
            logs[trial_id] = events.TrialLog(list(rows), {}, trial.last_result, known, stored)
        if self.storage.scheduler is None:
            return events.LogsRead(logs)
        self.inner = self.storage.scheduler[0].copy()
        return events.LogsRead(logs, copy.deepcopy(self.storage.scheduler[1]))

    def SaveScheduler(self, command):
        self.storage.scheduler = self.inner.copy(), command.saved

    def ArchiveJournal(self, command):
        self.storage.journal = JournalContents()

    def OpenJournal(self, command):
        self.storage.journal = JournalContents(list(command.records))

    def WriteJournal(self, command):
        self.storage.journal.records += [event.to_record() for event in command.events]
