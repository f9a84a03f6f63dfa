"""Does the model learn as hpbandster's does, and what does waiting for a seed's fixed order cost?

Time is simulated, so the figures do not depend on the machine or on its load.
"""

import argparse
import logging
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from benchmarks import rows
from benchmarks.search_quality import fast_densities
from benchmarks.search_quality.counting_ones import MAX_T, Problem
from benchmarks.search_quality.ours import Search
from benchmarks.search_quality.reference import HpBandSter

SPREAD, WAITING_LIMIT = 0.5, 1.05
WORKERS, TRAININGS = 4, 40  # for regret
TIMES = np.linspace(0, TRAININGS * MAX_T / WORKERS, 201)[1:]
TRIALS, WAITING_SEEDS = 286, 6  # two rounds of brackets
SEARCHES = {
    "hpbandster": partial(HpBandSter, workers=WORKERS),
    "SafeBOHB": partial(Search, workers=WORKERS, num_samples=1000, seeded=False, uses_model=True),
    "SafeBOHB with a seed": partial(Search, workers=WORKERS, num_samples=1000, seeded=True, uses_model=True),
}


def be_quiet():
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")


def regrets(name, seed):
    with fast_densities.fast_densities():
        return SEARCHES[name](Problem(seed, SPREAD)).run(until=TIMES[-1]).leader.regret_at(TIMES)


def waiting_cost(workers, spread, by_trial, seed):
    """With no model, both searches train the same trials for the same steps, and differ only in waiting."""
    problem = Problem(seed, spread, by_trial)
    fixed, free = (Search(problem, workers, TRIALS, seeded, False).run() for seeded in (True, False))
    assert fixed.steps == free.steps and len(fixed.trials) == TRIALS
    return fixed.now / free.now


def standard_error(values):
    return np.std(values, axis=0, ddof=1) / len(values) ** 0.5


def mean_and_error(values):
    return f"{np.mean(values):.3f} ± {standard_error(values):.3f}"


def measure_waiting(pool):
    cases = [(workers, SPREAD, by_trial) for by_trial in (False, True) for workers in (2, 4, 16)]
    for workers, spread, by_trial in [*cases, (4, 1.0, True)]:
        costs = list(pool.map(partial(waiting_cost, workers, spread, by_trial), range(WAITING_SEEDS)))
        between = "trials" if by_trial else "steps"
        what = (
            f"Time with a seed against without: {workers} workers, a spread of {spread:g} between {between}"
        )
        detail = f"{min(costs):.2f} to {max(costs):.2f}"
        if spread == SPREAD:
            rows.at_most(what, np.mean(costs), WAITING_LIMIT, detail)
        else:
            rows.record(what, f"{np.mean(costs):.2f}x ({detail})")


def measure_regret(pool, seeds):
    curves = {}
    for name in SEARCHES:
        curves[name] = np.array(list(pool.map(partial(regrets, name), range(seeds))))
        final, reference = curves[name][:, -1], curves["hpbandster"][:, -1]
        if name == "hpbandster":
            rows.record(f"Regret of hpbandster, over {seeds} seeds", mean_and_error(final))
        else:
            ratio = final.mean() / reference.mean()
            rows.at_most(f"Regret of {name}, against hpbandster's", ratio, 1, mean_and_error(final))
    return curves


def plot(curves, path):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(6.4, 3.6), layout="constrained")
    spent = TIMES * WORKERS / MAX_T
    for name, runs in curves.items():
        mean, error = runs.mean(0), standard_error(runs)
        axes.plot(spent, mean, label=name)
        axes.fill_between(spent, mean - error, mean + error, alpha=0.2)
    axes.set(xlabel="simulated worker time, in full trainings", ylabel="regret", ylim=(0, None))
    axes.set_title(f"Counting ones: mean and standard error of {len(runs)} seeds")
    axes.legend()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=48, help="for regret")
    arguments = parser.parse_args()
    be_quiet()
    fast_densities.check()
    with ProcessPoolExecutor(initializer=be_quiet) as pool:
        measure_waiting(pool)
        curves = measure_regret(pool, arguments.seeds)
    if path := rows.plot_path():
        plot(curves, path)


if __name__ == "__main__":
    main()
