"""SIGKILL for workers and the driver of a real study, at moments that no one chose."""

import random
import time

import psutil
import pytest

from tests.cluster.study import FOURTEEN, FOURTEEN_END_AT


def workers_of(cluster):
    raylet = psutil.Process(cluster.head_node.all_processes["raylet"][0].process.pid)
    return [child for child in raylet.children() if "ray::Toy" in " ".join(cmdline_of(child))]


def cmdline_of(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


@pytest.mark.soak
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", range(5))
def test_ten_kills(study, cluster, seed):
    dice, kills = random.Random(seed), []
    # Instant steps, so that the kills land in saves, restores, resets and the driver's own writes.
    done = study(qs=FOURTEEN, every=1, searcher="listed", max_failures=20, resume="AUTO", step_s=0.02)
    driver = done.start(num_to_keep=[None, 1][seed % 2])
    for steps_done in sorted(dice.sample(range(1, 42), 10)):
        taken = done.steps.total()
        while len(done.steps) < steps_done or done.steps.total() == taken:
            assert driver.is_alive(), done.log[-5000:]
            time.sleep(0.005)
        time.sleep(dice.uniform(0, 0.08))
        if dice.random() < 0.5 and (workers := workers_of(cluster)):
            dice.choice(workers).kill()
            kills.append("worker")
        else:
            driver.kill()
            done.wait(driver, -9)
            driver = done.start()
            kills.append("driver")
    done.wait(driver).assert_ends_right(FOURTEEN_END_AT, at_most_redone=10 + kills.count("driver"))
    done.assert_searcher_heard_all_once(FOURTEEN_END_AT)
    assert done.audit()[0] == 0
    print(f"seed {seed}: {kills.count('driver')} of the 10 kills hit the driver; redone {done.redone}")
