"""The best validation loss against wall time, beside what a user would pick instead.

Each contender searches undisturbed, and then with all its processes killed every minute.
"""

import argparse
import statistics
import sys

import numpy as np

from benchmarks import rows
from benchmarks.peers.runs import CONTENDERS, run_search

OURS = "SafeBOHB"
KILL_EVERY_S = 60
FIRST_KILL = (0.4, 0.6)  # as a part of the run's length, or of a minute if that is shorter


def kill_times(seed, seconds):
    first = np.random.default_rng(seed).uniform(*FIRST_KILL) * min(seconds, KILL_EVERY_S)
    return np.arange(first, seconds, KILL_EVERY_S).tolist()


def final_losses(runs, seconds):
    return [np.nan_to_num(run.best_loss_at(seconds), nan=np.inf) for run in runs]


def describe_wait(waits, since):
    if stuck := waits.count(np.inf):
        return f"no step after {stuck} of {len(waits)} {since}s"
    return f"first step {statistics.median(waits):.1f} s after a {since}"


def describe(runs, seconds):
    losses = final_losses(runs, seconds)
    new = statistics.median(run.new_steps for run in runs)
    repeated = statistics.median(len(run.steps) - run.new_steps for run in runs)
    parts = [
        f"Loss {statistics.median(losses):.4f} ({min(losses):.4f} to {max(losses):.4f})",
        f"{new:g} steps, and {repeated:g} repeated",
    ]
    if waits := [run.wait_for_step_after(kill) for run in runs for kill in run.kills]:
        parts.append(describe_wait(waits, "kill"))
    else:
        parts.append(describe_wait([run.wait_for_step_after(0) for run in runs], "start"))
    if exits := sum(run.exits for run in runs):
        parts.append(f"exits by itself: {exits}")
    return "; ".join(parts)


def record_who_wins(condition, results, seconds):
    losses = {name: statistics.median(final_losses(runs, seconds)) for name, runs in results.items()}
    steps = {name: statistics.median(run.new_steps for run in runs) for name, runs in results.items()}
    lower = [f"{name} ({loss / losses[OURS]:.2f}x)" for name, loss in losses.items() if loss < losses[OURS]]
    more = [f"{name} ({count / steps[OURS]:.2f}x)" for name, count in steps.items() if count > steps[OURS]]
    rows.record(f"**{condition}: a lower loss than {OURS}'s**", ", ".join(lower) or "None")
    rows.record(f"**{condition}: more steps than {OURS}**", ", ".join(more) or "None")


def plot(results, seconds, path):
    from matplotlib import pyplot, ticker

    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    times = np.linspace(0, seconds, 400)
    for axes, (condition, contenders) in zip(panels, results.items(), strict=False):
        for name, runs in contenders.items():
            curves = np.array([run.best_loss_at(times) for run in runs])
            axes.plot(times, np.median(curves, 0), label=name)
            axes.fill_between(times, curves.min(0), curves.max(0), alpha=0.15)
        for kill in (kill for run in runs for kill in run.kills):
            axes.axvline(kill, color="gray", linestyle=":", linewidth=1)
        axes.set(title=condition, xlabel="wall time since the start, s", xlim=(0, seconds), yscale="log")
    # The first steps' losses are far higher, and would flatten the rest.
    lowest = min(min(final_losses(runs, seconds)) for found in results.values() for runs in found.values())
    panels[0].set(
        ylabel="best validation loss", ylim=(0.9 * lowest, 6 * lowest) if lowest < np.inf else (0.01, 1)
    )
    panels[0].yaxis.set_major_locator(ticker.LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    panels[0].yaxis.set_major_formatter("{x:g}")
    panels[0].yaxis.set_minor_formatter(ticker.NullFormatter())
    panels[0].legend()
    figure.suptitle(f"Digits: the median and range of {len(runs)} seeds. Dotted lines are their kills.")
    figure.savefig(path, dpi=110)
    pyplot.close(figure)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=52, help="of each run")
    parser.add_argument("--only-preempted", action="store_true")
    arguments = parser.parse_args()
    seconds, results, broken = arguments.seconds, {}, []
    for condition in ["Preempted"] if arguments.only_preempted else ["Undisturbed", "Preempted"]:
        found = results[condition] = {name: [] for name in CONTENDERS}
        for name, runs in found.items():
            for seed in range(arguments.seeds):
                kills = kill_times(seed, seconds) if condition == "Preempted" else []
                runs.append(last := run_search(name, seed, seconds, kills))
                print(f"  {name}, seed {seed}: {len(last.steps)} steps", flush=True)
                if last.exits or not last.steps:
                    print(last.output[-3000:], flush=True)
                if not last.steps or (name == OURS and last.exits):
                    broken.append(f"{name} with seed {seed}")
            rows.record(f"{condition}, {seconds:g} s: {name}", describe(runs, seconds))
        if all(run.steps for run in found[OURS]):
            record_who_wins(condition, found, seconds)
        if path := rows.plot_path():
            plot(results, seconds, path)
    if broken:
        sys.exit(f"These took no step, or crashed: {', '.join(broken)}")


if __name__ == "__main__":
    main()
