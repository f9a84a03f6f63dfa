"""Tells lost state from noise, from three runs of one step.

A is the straight run's step after a save. B is that step after a restore in a new process, and C is B once
more. What differs between B and C is noise. What is the same in both, and far from A, was lost. docs/check.md
explains the exceptions.
"""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

from tune_resume.check import names
from tune_resume.check.values import ABSENT, Key, Observation, Run, Value, are_close, distance
from tune_resume.check.verdict import FAR, FLOAT32_PRECISION, ROUNDING, Verdict

SMALL_NOISE = 1e-4  # noise below this cannot move a coarse value by `LARGE_JUMP`
LARGE_JUMP = 0.25
MIN_GAUGE, MAX_GAUGE_DRIFT = 100, 0.1  # see `_may_be_a_gauge`
MAX_DIFFERENCES_SHOWN = 8


@dataclass(frozen=True)
class Rules:
    metric: str | None = None  # the result that ranks trials
    # With a tolerance, every difference beyond it counts, even if it is noise.
    tolerance: float | None = None
    is_ignored: Callable[[str], bool] = lambda name: False


@dataclass(frozen=True)
class Difference:
    key: Key
    before: Value  # at the step before, in the straight run
    a: Value
    b: Value
    c: Value

    @property
    def size(self) -> float:
        return min(distance(self.a, self.b), distance(self.a, self.c))

    @property
    def noise(self) -> float:
        return distance(self.b, self.c)

    @property
    def went_back(self) -> bool:
        return distance(self.before, self.b) <= ROUNDING < distance(self.before, self.a)

    @property
    def is_redrawn_input(self) -> bool:
        """The step leaves it alone, and each process has its own."""
        runs = (self.a, self.b, self.c)
        is_fixed = self.key.place == "input" and self.before.digest == self.a.digest
        return is_fixed and len({run.digest for run in runs if run is not ABSENT}) == len(runs)

    def __str__(self) -> str:
        place, name = self.key
        if self.a.shown == self.b.shown:
            return f"{name}: {self.a.shown}, with other values"
        subject = "the result is " if place == "result" else ""
        return f"{name}: {subject}{self.a.shown} straight, {self.b.shown} resumed"


def judge(straight: Run, resume: Callable[[], Run], saved_at: int, rules: Rules) -> Verdict:
    """`resume` restores the straight run's save in a new process. It is called again if the two differ."""
    resumed = resume()
    if not any(step.differences for step in _compare(straight, resumed, resumed, rules)):
        return Verdict("verified", "Resume verified: a restore in a new process gave the same numbers.")

    steps = _compare(straight, resumed, resume(), rules)
    for number, step in enumerate(steps, saved_at + 1):
        lost = step.lost() if resumed.read_checkpoint else step.differences
        counted = lost if rules.tolerance is None else step.differences
        if counted:
            cause = _likely_cause(lost, resumed, step.noise)
            return Verdict("differs", _report(counted, saved_at, number, cause), step.noise)
    return _verdict_on_noise(steps[0])


def _compare(straight: Run, b: Run, c: Run, rules: Rules) -> list["StepComparison"]:
    def step(run: Run, index: int) -> Observation:
        return run.steps[index] if index < len(run.steps) else Observation()  # it ended early

    return [
        StepComparison(straight.steps[index], a, step(b, index), step(c, index), rules)
        for index, a in enumerate(straight.steps[1:])
    ]


class StepComparison:
    def __init__(
        self, before: Observation, a: Observation, b: Observation, c: Observation, rules: Rules
    ) -> None:
        self._rules = rules
        self._warm_seconds, self._cold_seconds = a.seconds, b.seconds
        found = [
            Difference(key, before.get(key), a.get(key), b.get(key), c.get(key))
            for key in {**a.values, **b.values}
            if not a.get(key).digest == b.get(key).digest == c.get(key).digest
        ]
        redrawn = [difference for difference in found if difference.is_redrawn_input]
        found = [difference for difference in found if self._is_about_training(difference)]
        self.differences = [difference for difference in found if self._is_beyond_tolerance(difference)]
        self.varying = [difference for difference in found if difference.noise]
        # Any other value that varies may be a timing under a name that does not say so.
        noises = [d.noise for d in self.varying if self._is_of_the_model(d) or _varies_by_rounding(d)]
        self.noise = statistics.median(noises) if noises else 0.0
        # With little noise, training does not depend on them.
        self.redrawn = [d for d in redrawn if self.noise > SMALL_NOISE and not rules.is_ignored(d.key.name)]

    def _is_about_training(self, difference: Difference) -> bool:
        (place, name), before, a, b = difference.key, difference.before, difference.a, difference.b
        if place == "input" or self._rules.is_ignored(name) or a.is_opaque or b.is_opaque:
            return False
        is_on_one_side = a is ABSENT or b is ABSENT
        if is_on_one_side and (place == "file" or (place == "attribute" and _is_private(name))):
            return False  # libraries add these on first use
        if a.is_array and not a.is_float:
            return before.digest != a.digest  # else it is a generator that the step does not use
        if a.is_array or self._is_metric(difference):
            return not (difference.noise and names.describes_the_process(name))
        # With a tolerance, the name alone is not enough: `eta` may be a learning rate, `time` a simulation's.
        may_go_by_name = difference.noise or self._rules.tolerance is None
        if (may_go_by_name and names.describes_the_process(name)) or self._follows_the_clock(difference):
            return False
        if a.numbers is None and difference.noise:
            return False  # text that differs in every run: a path or an id
        if before.digest == a.digest and not names.measures_quality(name):
            # The step does not change it, so it says how the process began, such as a first epoch.
            return a.is_float and not difference.noise
        return True

    def _follows_the_clock(self, difference: Difference) -> bool:
        """It grew by as many seconds or milliseconds as the step itself did."""
        a, b = difference.a, difference.b
        if a.numbers is None or b.numbers is None or names.measures_quality(difference.key.name):
            return False
        growth = b.numbers[-1] - a.numbers[-1]
        extra_seconds = self._cold_seconds - self._warm_seconds
        return self._may_be_rounded_seconds(difference) or (
            extra_seconds > 0.05
            and any(math.isclose(growth, extra_seconds * unit, rel_tol=0.1) for unit in (1, 1000))
        )

    def _may_be_rounded_seconds(self, difference: Difference) -> bool:
        """A part of the step that is slower in a cold process, rounded so that B and C agree."""
        a, b = difference.a, difference.b
        if (
            difference.key.place == "file"
            or not (a.is_float and b.is_float)
            or names.is_scheduled(difference.key.name)
        ):
            return False
        warm, cold = float(a.numbers[-1]), float(b.numbers[-1])
        is_rounded = round(warm, 3) == warm and round(cold, 3) == cold
        # Rounding up can double a duration.
        fits_the_step = warm <= 2 * self._warm_seconds and cold <= 2 * self._cold_seconds
        return is_rounded and fits_the_step and 0 <= warm < cold

    def _is_beyond_tolerance(self, difference: Difference) -> bool:
        a, b, tolerance = difference.a, difference.b, self._rules.tolerance
        return distance(a, b) > 0 and not (tolerance and are_close(a, b, tolerance))

    def _is_metric(self, difference: Difference) -> bool:
        return difference.key == ("result", self._rules.metric)

    def _is_of_the_model(self, difference: Difference) -> bool:
        """Certainly no timing."""
        return (
            self._is_metric(difference)
            or difference.a.is_array
            or names.measures_quality(difference.key.name)
        )

    def lost(self) -> list[Difference]:
        """The differences that noise does not explain."""
        return self.redrawn + [difference for difference in self.differences if self._is_lost(difference)]

    def _is_lost(self, difference: Difference) -> bool:
        if _may_be_a_gauge(difference) and not self._is_of_the_model(difference):
            return False
        size, noise = difference.size, difference.noise
        is_coarse = difference.b.is_coarse or names.changes_in_jumps(difference.key.name)
        if not noise and self.varying and is_coarse:
            return self._is_coarse_value_lost(difference)
        if not noise and not self.noise:
            may_be_rounding = difference.a.is_float and self._rules.tolerance is None
            return size > (ROUNDING if may_be_rounding else 0)
        # Where other values vary about as much, B and C may be close by chance.
        far = FAR if size > 10 * self.noise else 100 * FAR
        if size <= far * max(noise, FLOAT32_PRECISION):
            return False
        return not noise or _varies_by_rounding(difference) or self._is_of_the_model(difference)

    def _is_coarse_value_lost(self, difference: Difference) -> bool:
        """B and C may agree on it by chance, so it takes more than a difference from A."""
        if difference.went_back and _counts_steps(difference):
            return True
        if self.noise > SMALL_NOISE or difference.size < LARGE_JUMP:
            return False
        return difference.went_back or not self.noise


def _varies_by_rounding(difference: Difference) -> bool:
    """No clock repeats itself this closely."""
    return difference.b.is_float and difference.noise <= 10 * ROUNDING


def _may_be_a_gauge(difference: Difference) -> bool:
    """A large integer result that moved little, as memory in use does. A lost count is off by about half."""
    (place, name), a = difference.key, difference.a
    if place != "result" or a.numbers is None or a.is_float or names.counts_steps(name):
        return False
    return min(a.numbers) >= MIN_GAUGE and difference.size < MAX_GAUGE_DRIFT


def _counts_steps(difference: Difference) -> bool:
    before, a = difference.before.numbers, difference.a.numbers
    if before is None or a is None or not names.counts_steps(difference.key.name):
        return False
    return difference.key.place == "result" and a[0] in (before[0] + 1, 2 * before[0], 2 * before[0] + 1)


def _is_private(path: str) -> bool:
    return any(part.startswith("_") for part in path.split("."))


# Messages


def _report(differences: list[Difference], saved_at: int, step: int, cause: str) -> str:
    lines = [f"  {difference}" for difference in differences[:MAX_DIFFERENCES_SHOWN]]
    if len(differences) > MAX_DIFFERENCES_SHOWN:
        lines.append(f"  and {len(differences) - MAX_DIFFERENCES_SHOWN} more")
    heading = (
        f"Resume differs: saved at step {saved_at} and resumed in a new process, it first differs from a "
        f"straight run at step {step}:"
    )
    return "\n".join([heading, *lines, cause])


def _likely_cause(lost: list[Difference], resumed: Run, noise: float) -> str:
    if not resumed.read_checkpoint:
        return (
            "The function never read its checkpoint, so it starts again after every pause or failure. Load "
            "tune.get_checkpoint() when it starts (in Lightning, pass it as ckpt_path), or use Loop."
        )
    if not lost:
        amount = f" by {noise:.1g} of its values" if noise else ""
        return (
            f"Two resumed runs differ from each other too{amount}, so this may be noise. Look for unseeded "
            "randomness. Pass tolerance= for GPU noise, or ignore= for timings."
        )
    if any(difference.is_redrawn_input for difference in lost):
        return (
            "It draws other data at each start, and so at each resume. Seed the code that draws it, such as "
            "random_split(..., generator=) or train_test_split(..., random_state=), or save it."
        )
    if any(key.place == "attribute" for step in resumed.steps for key in step.values):
        return (
            "Look for state that is not on self or tracked: in a global, a closure, not_saved or a "
            "library's own memory. Keep it on self, track it, or use tune_resume.register for its class."
        )
    return (
        "Look for state that the checkpoint lacks or that is not loaded, such as an optimizer, a schedule or "
        "a random generator. Save it too, or let ResumableTrainable or Loop do the saving."
    )


def _verdict_on_noise(step: StepComparison) -> Verdict:
    rounding = [d.size for d in step.differences if not d.noise and d.size <= ROUNDING]
    noise = step.noise or max(rounding, default=0.0)
    if noise:
        message = (
            f"Resume verified, up to noise: two runs of one step differ by {noise:.1g} of their values, and "
            "a restore in a new process changed no more than noise could."
        )
        if noise * FAR >= 1:
            message += " That much noise can hide lost state; seed the step for a sharper check."
        return Verdict("noisy", message, noise)
    message = "Resume verified: a restore in a new process gave the same numbers"
    if varying := [difference.key.name for difference in step.varying]:
        message += f", but for {', '.join(varying[:3])}, which no two runs agree on"
    return Verdict("verified", f"{message}.")
