"""One seed gives one search, through kills and through growth. A round of brackets here has five trials."""

import json
import os
import signal
from collections import Counter

import pytest

from tests.cluster import plain_search
from tests.cluster.study import PROCESSES
from tune_resume import cli


@pytest.fixture
def run(cluster):
    def run(stage, exit_code=0, **options):
        """Returns each configuration's losses."""
        stage.mkdir(exist_ok=True)
        process = PROCESSES.Process(
            target=plain_search.main, args=(stage, cluster.address, dict(os.environ), options)
        )
        process.start()
        process.join(200)
        process.kill()
        assert process.exitcode == exit_code, (stage / "log").read_text()[-6000:]
        return None if exit_code else dict(json.loads((stage / "curves.json").read_text()))

    return run


def steps(stage):
    return Counter((stage / "steps").read_text().splitlines())


@pytest.mark.parametrize(
    "sampler",
    [
        "built in",
        pytest.param("sample_from", marks=pytest.mark.extra),
        pytest.param("TuneBOHB", marks=pytest.mark.soak),
        pytest.param("OptunaSearch", marks=pytest.mark.soak),
    ],
)
def test_kills_more_workers_and_growth_give_the_undisturbed_search(sampler, run, tmp_path):
    expected = run(tmp_path / "calm", sampler=sampler, num_samples=15, max_concurrent_trials=1)
    assert len(expected) == 15

    (stage := tmp_path / "rough").mkdir()
    (stage / "kill-worker-4").touch()
    (stage / "kill-driver-12").touch()
    run(stage, exit_code=-signal.SIGKILL, sampler=sampler, num_samples=8)
    assert len(run(stage, sampler=sampler, num_samples=8)) == 8
    assert (stage / "killed-worker").exists() and (stage / "killed-driver").exists()
    before = steps(stage)
    assert run(stage, sampler=sampler, num_samples=15) == expected
    assert not (steps(stage) - before) & before, "a finished step ran again"


@pytest.mark.extra
@pytest.mark.parametrize(
    ("entry", "sampler", "said"),
    [
        ("Tuner", "random", "are sampled at random"),
        ("tune.run", "BasicVariantGenerator", "are sampled at random"),
        ("Tuner", "built in", "come from BOHB's model"),
        ("tune.run", "built in", "come from BOHB's model"),
    ],
)
def test_the_model_is_used_unless_the_user_gave_a_searcher(entry, sampler, said, run, tmp_path):
    options = {"max_concurrent_trials": 1} if sampler == "built in" else {}
    run(tmp_path, entry=entry, sampler=sampler, num_samples=1, max_t=1, **options)
    assert f"Configurations {said}" in (tmp_path / "log").read_text()


@pytest.mark.extra
def test_a_tuner_search_goes_on_to_a_higher_max_t(run, tmp_path, capsys):
    options = {"sampler": "built in", "num_samples": 5}
    short = run(tmp_path, entry="Tuner", stop={"training_iteration": 3}, **options)
    run(tmp_path, exit_code=1, max_t=9, stop={"training_iteration": 3}, **options)
    assert (
        "stop= ends trials at training_iteration=3, so raise that to 9 too" in (tmp_path / "log").read_text()
    )

    longer = run(tmp_path, max_t=9, stop={"training_iteration": 9}, **options)
    assert {x: len(losses) for x, losses in longer.items()} == {
        x: 9 if len(losses) == 3 else 1 for x, losses in short.items()
    }
    assert all(longer[x][:3] == losses for x, losses in short.items())
    assert max(steps(tmp_path).values()) == 1
    assert run(tmp_path, entry="Tuner.restore", **options) == longer
    assert cli.main(["audit", str(tmp_path / "exp")]) == 0, capsys.readouterr().out

    at_once = run(tmp_path / "at once", max_t=9, sampler="built in", num_samples=3)
    winner = max(at_once, key=lambda x: len(at_once[x]))
    assert len(at_once[winner]) == 9 and longer[winner] == at_once[winner]


@pytest.mark.extra
def test_a_higher_max_t_takes_todays_stopper(run, tmp_path):
    [short] = run(tmp_path, sampler="built in", num_samples=1, stop=3).values()
    [longer] = run(tmp_path, sampler="built in", num_samples=1, max_t=9, stop=9).values()
    assert (len(short), len(longer), longer[:3]) == (3, 9, short)
