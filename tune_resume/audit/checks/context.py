"""What a check of one trial needs to know about the rest of the experiment, worked out once."""

import math

from tune_resume.audit.read.experiment import Experiment
from tune_resume.audit.read.logs import Discontinuity, reported_metrics
from tune_resume.audit.read.trial import Trial
from tune_resume.experiment.ray_files import SNAPSHOT_PREFIX
from tune_resume.search.hyperband.state import HyperBandState
from tune_resume.search.journal_events import Exploited, Replaced


class Context:
    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self.is_running = bool(experiment.running_driver)

        self.replaced_ids: set[str] = set()  # trials that failed and were restarted under a new id
        self._journal_exploits: set[tuple[str | None, int]] = set()  # (trial id, iteration that it went to)
        for event in experiment.journal.events:
            if isinstance(event, Replaced):
                self.replaced_ids.add(event.old)
            elif isinstance(event, Exploited):
                self._journal_exploits.add((event.trial, event.iteration))

        # Several runs may share a folder. A trial belongs to the run of the last snapshot that lists it.
        self._run_of_trial: dict[str | None, str] = {}
        for name, snapshot in experiment.driver_files.snapshots.items():
            self._run_of_trial.update(dict.fromkeys(snapshot.trials, name))
        self._highest_iteration: dict[str | None, int] = {}  # by run
        for trial in experiment.trials:
            run = self._run_of_trial.get(trial.trial_id)
            self._highest_iteration[run] = max(self._highest_iteration.get(run, 0), trial.iteration_reached)

        self.metrics_finite_in_some_trial: set[str] = set()  # needed only if the search's metric is unknown
        if not experiment.metric:
            for trial in experiment.trials:
                for name, value in reported_metrics(trial.log.last_result).items():
                    if math.isfinite(value):
                        self.metrics_finite_in_some_trial.add(name)

    def is_left_out_of_resume(self, trial: Trial) -> bool:
        """Ray resumes only the newest snapshot's trials, and a Safe scheduler adds those of its journal."""
        files = self.experiment.driver_files
        newest = files.snapshots.get(max(files.of_kind(SNAPSHOT_PREFIX), default=""))  # None if it is damaged
        return newest is not None and trial.trial_id not in newest.trials and not trial.in_journal

    def was_cut_by_fail_fast(self, trial: Trial) -> bool:
        """Whether Ray terminated it because another trial failed. One that ends by itself reports `done`."""
        if trial.status != "TERMINATED" or not trial.in_snapshot:
            return False
        if not self.experiment.driver_files.snapshots[self._run_of_trial[trial.trial_id]].failed_fast:
            return False
        if trial.in_journal:
            return trial.in_journal.outcome is None
        return not (trial.in_snapshot.last_result.get("done") or trial.log.last_result.get("done"))

    def was_stopped_early(self, trial: Trial) -> bool:
        if trial.status != "TERMINATED" or self.was_cut_by_fail_fast(trial):
            return False
        if trial.in_journal and trial.in_journal.outcome != "stopped":
            return False
        search = self.experiment.journal.search
        if isinstance(search, HyperBandState) and trial.trial_id in search.entries:
            return search.entries[trial.trial_id].dropped
        run = self._run_of_trial.get(trial.trial_id)
        return 0 < trial.iteration_reached < self._highest_iteration[run]

    def is_exploit(self, trial: Trial, discontinuity: Discontinuity) -> bool:
        """Whether the trial continued from a copy of another trial's checkpoint here, as in PBT."""
        if discontinuity.has_restored_from or discontinuity.config_changed:
            return True
        before, after = trial.log.iterations_around(discontinuity)
        tag = trial.in_snapshot.tag if trial.in_snapshot else str(trial.log.last_result.get("experiment_tag"))
        original_tag, _, _ = tag.partition("@perturbed")
        if (original_tag, before) in self.experiment.pbt_exploits:
            return True
        return any((trial.trial_id, iteration) in self._journal_exploits for iteration in (after - 1, after))
