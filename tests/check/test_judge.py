"""Each case gives a value in four runs: the step before the save, then A, B and C."""

import json
import math
import time

import numpy as np
import pytest

from tune_resume.check.judge import Rules, judge
from tune_resume.check.values import Key, Observation, Run, array_value, plain_value, result_values

LOSS, EARLIER = 0.4371928374650192, 0.9182736450918273
EXACT = (EARLIER, LOSS, LOSS, LOSS)
LOST = (EARLIER, LOSS, LOSS * 1.02, LOSS * 1.02)
GPU_NOISE = (EARLIER, LOSS, LOSS * (1 + 2e-7), LOSS * (1 - 1e-7))
UNSEEDED = (EARLIER, LOSS, LOSS * 1.3, LOSS * 1.1)
TIMING = (0.0131415, 0.0112358, 0.0272718, 0.0241421)
WEIGHTS = np.random.default_rng(0).standard_normal(100_000).astype(np.float32)


def observations(results, attributes=None, seconds=(0, 0, 0, 0)):
    found = []
    for run in range(4):
        values = result_values({name: four[run] for name, four in results.items() if four[run] is not None})
        for name, four in (attributes or {}).items():
            if isinstance(four[run], np.ndarray):
                values[Key("attribute", name)] = array_value([four[run]], "an array")
            elif four[run] is not None:
                values[Key("attribute", name)] = plain_value(four[run])
        found.append(Observation(values, seconds[run]))
    return found


def verdict_on(results, attributes=None, read_checkpoint=True, metric="loss", tolerance=None, **options):
    before, a, b, c = observations(results, attributes, **options)
    resumed = iter([Run([b], read_checkpoint), Run([c], read_checkpoint)])
    return judge(Run([before, a]), lambda: next(resumed), 1, Rules(metric, tolerance))


def test_a_second_process_is_started_only_for_a_difference_that_could_count():
    before, a, b, _ = observations({"loss": EXACT, "step_time": TIMING, "pid": (1, 1, 2, 3)})
    resumed = [Run([b])]
    assert judge(Run([before, a]), resumed.pop, 1, Rules("loss")).outcome == "verified"


HARMLESS = {
    "x": TIMING,
    "y": tuple(1 / seconds for seconds in TIMING),
    "cold": (2.00013, 0.00013, 2.00011, 2.00027),
    "samplesPerSecond": (10, 900, 10, 10),
    "perf/fwd_ms": (30, 2, 30, 30),
    "peak_mem": (100, 140, 100, 100),
    "forward_calls": (1, 2, 1, 1),
    "who": (4711, 4711, 4800, 4801),
    "machine": ("a", "a", "b", "b"),
    "scratch": ("/tmp/a/1", "/tmp/a/2", "/tmp/b/2", "/tmp/c/2"),
    "start_epoch": (0, 0, 1, 1),
    "came_back": (False, False, True, True),
    "loaded_from": (None, None, "checkpoint_0", "checkpoint_0"),
    "at": tuple(time.time() + seconds for seconds in (0, 1, 900, 900.1)),
    "data_time.average": (0.5, 0.25, 0.5, 0.5),
    "diverged": (math.nan,) * 4,
    "laps": ([0.1], [0.1, 0.011], [0.1, 0.1], [0.1, 0.1]),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_describes_the_process_raises_no_alarm_and_hides_no_loss(name):
    extra = {name: HARMLESS[name]}
    assert verdict_on({"loss": EXACT, **extra}).outcome == "verified"
    assert verdict_on({"loss": EXACT}, attributes=extra).outcome == "verified"
    for loss in (LOST, (1.0, 0.5, 1.0, 1.0), (4, 2, 3, 3)):
        verdict = verdict_on({"loss": loss, **extra})
        assert verdict.outcome == "differs" and f"  {name}:" not in verdict.message


@pytest.mark.parametrize("name", ["eta", "speed", "env.time", "memory", "calls"])
def test_with_a_tolerance_a_name_excuses_only_what_no_two_runs_agree_on(name):
    lost, seconds = (0.5, 0.25, 0.5, 0.5), (0.01, 0.01, 0.01, 0.01)
    assert verdict_on({"loss": EXACT}, {name: lost}, tolerance=0, seconds=seconds).outcome == "differs"
    assert verdict_on({"loss": EXACT}, {name: TIMING}, tolerance=0, seconds=seconds).outcome == "verified"


def test_a_rounded_timing_under_any_name_is_known_by_the_steps_own_time():
    results = {"loss": EXACT, "z": (0.5, 0.0, 0.5, 0.5)}
    assert verdict_on(results, seconds=(0.51, 0.01, 0.52, 0.51)).outcome == "verified"
    assert verdict_on(results).outcome == "differs"


def test_a_rounded_timing_of_part_of_a_step_is_not_taken_for_a_schedule():
    rounded, seconds = (0.04, 0.02, 0.04, 0.04), (0.9, 0.3, 2.5, 2.4)
    assert verdict_on({"loss": EXACT, "io": rounded}, seconds=seconds).outcome == "verified"
    assert verdict_on({"loss": LOST, "io": rounded}, seconds=seconds).outcome == "differs"
    assert verdict_on({"loss": EXACT, "lr": rounded}, seconds=seconds).outcome == "differs"
    for no_duration in [(40.0, 20.0, 40.0, 40.0), (0.02, 0.04, 0.02, 0.02), LOST]:
        assert verdict_on({"loss": EXACT, "io": no_duration}, seconds=seconds).outcome == "differs"


def test_a_large_integer_that_moves_little_is_a_gauge_and_not_a_lost_count():
    gauge = (404_100, 404_912, 406_728, 406_728)
    assert verdict_on({"loss": EXACT, "peak": gauge}).outcome == "verified"
    assert verdict_on({"loss": LOST, "peak": gauge}).outcome == "differs"
    assert verdict_on({"peak": gauge}, metric="peak").outcome == "differs"
    assert verdict_on({"loss": EXACT, "global_step": gauge}).outcome == "differs"
    assert verdict_on({"loss": EXACT, "tokens": (4096, 8192, 4096, 4096)}).outcome == "differs"


def test_timings_in_an_array_or_from_an_old_clock_are_not_taken_for_noise(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", lambda: 1e7)
    attributes = {
        "step_times": tuple(np.array([0.1, seconds]) for seconds in TIMING),
        "t0": tuple(1e7 - ago for ago in (9.1, 8.2, 5.3, 2.4)),
    }
    assert verdict_on({"loss": EXACT}, attributes).outcome == "verified"


def test_noise_is_measured_and_hides_no_loss():
    verdict = verdict_on({"loss": GPU_NOISE})
    assert verdict.outcome == "noisy" and "3e-07" in verdict.message
    far = (*GPU_NOISE[:2], GPU_NOISE[2] * 1.01, GPU_NOISE[3] * 1.01)
    assert verdict_on({"loss": far}).outcome == "differs"
    assert verdict_on({"loss": GPU_NOISE, "unnamed": far}).outcome == "differs"
    assert verdict_on({"loss": LOST, "reward": UNSEEDED}).outcome == "differs"
    assert verdict_on({"loss": GPU_NOISE, "lr": (0.1, 0.05, 0.1, 0.1)}).outcome == "differs"


def test_two_resumed_runs_may_round_alike():
    one_unit_off = float(np.nextafter(np.float32(LOSS), np.float32(1)))
    verdict = verdict_on({"loss": (EARLIER, float(np.float32(LOSS)), one_unit_off, one_unit_off)})
    assert verdict.outcome == "noisy"


@pytest.mark.parametrize("noise", [GPU_NOISE, UNSEEDED])
@pytest.mark.parametrize("name", ["accuracy", "hit_share"])
def test_a_coarse_value_proves_nothing_under_noise(name, noise):
    for convert in (float, lambda number: float(np.float32(number))):
        coarse = tuple(convert(hits / 360) for hits in (301, 302, 301, 301))
        assert verdict_on({"loss": noise, name: coarse}, metric=name).outcome == "noisy"
        assert verdict_on({"loss": EXACT, name: coarse}, metric=name).outcome == "differs"


def test_a_restart_shows_through_any_noise():
    assert verdict_on({"loss": UNSEEDED, "epoch": (0, 1, 0, 0)}).outcome == "differs"
    assert verdict_on({"loss": UNSEEDED, "wins": (0, 1, 0, 0)}).outcome == "noisy"
    assert "never read" in verdict_on({"loss": UNSEEDED}, read_checkpoint=False).message
    assert "can hide lost state" in verdict_on({"loss": UNSEEDED}).message


def test_a_number_that_becomes_nan_or_goes_missing_differs():
    assert verdict_on({"loss": (EARLIER, LOSS, math.nan, math.nan)}).outcome == "differs"
    assert verdict_on({"loss": EXACT, "val": (None, LOSS, None, None)}).outcome == "differs"
    assert verdict_on({"loss": EXACT}, {"optimizer._name": (None, None, "a", "a")}).outcome == "verified"


def test_one_element_of_a_large_array_is_found_under_noise():
    def noisy(seed, change=0.0):
        array = WEIGHTS * (1 + 1e-7 * np.random.default_rng(seed).standard_normal(WEIGHTS.size))
        array[54_321] += change
        return array.astype(np.float32)

    assert verdict_on({}, {"w": (-WEIGHTS, noisy(1), noisy(2), noisy(3))}).outcome == "noisy"
    verdict = verdict_on({}, {"w": (-WEIGHTS, noisy(1), noisy(2, 1), noisy(3, 1))})
    assert "  w: an array, with other values\nLook for state that is not on self" in verdict.message


@pytest.mark.parametrize("size", [1e-7, 1e-4, 0.1])
def test_random_noise_raises_no_alarm(size):
    rng = np.random.default_rng(0)
    for _ in range(300):
        losses = [np.float32(LOSS) * np.float32(1 + size * rng.standard_normal(4)) for _ in range(5)]
        results = {f"loss{'_' * n}": tuple(four.tolist()) for n, four in enumerate(losses)}
        results |= {"epoch": (1, 2, 2, 2), "t": tuple(rng.lognormal(size=4).tolist())}
        assert verdict_on(results).outcome != "differs", results


def test_an_observation_survives_json():
    sent = observations({"loss": LOST, "nan": (math.nan,) * 4}, {"w": (WEIGHTS,) * 4})
    before, a, b, _ = (Observation.from_json(json.loads(json.dumps(step.to_json()))) for step in sent)
    assert judge(Run([before, a]), lambda: Run([b]), 1, Rules()) == judge(
        Run(sent[:2]), lambda: Run([sent[2]]), 1, Rules()
    )
