"""The built-in sampler, on Ray's own search algorithm and trials. No cluster is started."""

import copy
import logging
import math
import random
import statistics
from contextlib import nullcontext
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pytest
from ray import tune
from ray.tune.impl.placeholder import create_resolvers_map, inject_placeholders
from ray.tune.search import BasicVariantGenerator, SearchGenerator
from ray.tune.search.bohb import TuneBOHB

from tune_resume import CannotResume
from tune_resume.search.bohb_model import MAX_RESULTS, RANDOM_FRACTION, BohbModel
from tune_resume.search.commands import AskSearcher, SaveSearcher
from tune_resume.storage.layout import SEARCHER_STATE
from tune_resume.storage.path import StoragePath
from tune_resume.tune.driver import spaces
from tune_resume.tune.driver.searcher import Searcher
from tune_resume.tune.driver.suggester import Suggester, restore_sampled_values
from tune_resume.tune.private.run_arguments import RunArguments, objects_in

EVERY_KIND = {
    "lr": tune.loguniform(1e-5, 1e-1),
    "dropout": tune.quniform(0, 0.5, 0.1),
    "net": {
        "width": tune.qrandint(16, 256, 16),
        "depth": tune.randint(1, 4),
        "act": tune.choice(["a", None]),
    },
    "layers": [tune.lograndint(1, 100), tune.choice([(8, 8), (16,)])],
    "shift": tune.randn(0, 2),
    "only": tune.choice([7]),
    "data": "v1",
}


class Idle(tune.Trainable):
    pass


class Search:
    """Calls the searcher as `tune.run` and the driver do."""

    def __init__(self, folder, space, samples=100, seed=None, algorithm=None, wants_model=True):
        self.folder, self.resolvers, self.trials = folder, create_resolvers_map(), []
        self.algorithm = algorithm or BasicVariantGenerator()
        self.suggester = Suggester(self.algorithm, seed, wants_model)
        config = inject_placeholders(cloudpickle.loads(cloudpickle.dumps(space)), self.resolvers)
        experiment = tune.Experiment("x", Idle, config=config, num_samples=samples, storage_path=str(folder))
        self.algorithm.add_configurations([experiment])
        self.searcher = self.resumed_with(space, samples)

    def resumed_with(self, space, samples=1):
        space = inject_placeholders(copy.deepcopy(space), resolvers := create_resolvers_map())
        known = {"num_samples": samples, "space": space, "objects": objects_in(resolvers)}
        arguments = RunArguments(**{**dict.fromkeys(RunArguments.__dataclass_fields__), **known})
        settings = {"metric": "score", "mode": "max"}
        return Searcher(self.suggester, StoragePath.at(str(self.folder)), settings, arguments)

    def suggest(self, count, score=None):
        for _ in range(count):
            asked = AskSearcher(ignore_its_cap=True, number=len(self.trials))
            trial = self.searcher.next_trial(asked) if self.trials else self.algorithm.next_trial()
            if trial is None:
                break
            trial.resolve_config_placeholders(self.resolvers)
            self.suggester.on_trial_added(trial)
            self.trials.append(trial)
            if score:
                result = {"score": score(trial.config), "hyperband_info": {"budget": 1}}
                self.searcher.tell(trial.trial_id, result)
        return [trial.config for trial in self.trials]


@pytest.mark.slow
def test_the_model_keeps_types_ranges_and_quantization(tmp_path, monkeypatch):
    proposals, propose = [], BohbModel.propose
    monkeypatch.setattr(BohbModel, "propose", lambda model: proposals.append(propose(model)) or proposals[-1])
    search = Search(tmp_path, EVERY_KIND, seed=0)
    for number, config in enumerate(search.suggest(30, score=lambda config: config["lr"])):
        net, (size, shape) = config["net"], config["layers"]
        assert type(config["lr"]) is float and 1e-5 <= config["lr"] <= 1e-1
        assert config["dropout"] == pytest.approx(round(config["dropout"], 1))
        assert type(net["width"]) is int and net["width"] in range(16, 257, 16)
        assert type(net["depth"]) is int and net["depth"] in (1, 2, 3) and net["act"] in ("a", None)
        assert type(size) is int and 1 <= size < 100 and shape in ((8, 8), (16,))
        assert (type(config["shift"]), config["only"], config["data"]) == (float, 7, "v1")
        trial = search.trials[number]
        assert trial.experiment_tag.startswith(f"{number}_") and trial.evaluated_params["lr"] == config["lr"]
    assert sum(point is not None for point in proposals) >= 4


@pytest.mark.slow
def test_the_model_learns_and_the_seed_fixes_it(tmp_path):
    def distances(seed):
        np.random.seed(random.randrange(2**32))
        search = Search(tmp_path, {"x": tune.uniform(0, 1)}, seed=seed)
        return [abs(c["x"] - 0.8) for c in search.suggest(40, score=lambda config: -abs(config["x"] - 0.8))]

    found = distances(seed=1)
    assert statistics.median(found[20:]) < 0.1  # at random, it is 0.3
    assert found == distances(seed=1) != distances(seed=2)


def test_until_it_has_a_model_it_draws_what_ray_draws(tmp_path):
    np.random.seed(5)
    ours = Search(tmp_path, EVERY_KIND).suggest(5)
    np.random.seed(5)
    assert ours == Search(tmp_path, EVERY_KIND, wants_model=False).suggest(5)


def hpbandsters_proposal(levels, results):
    from ConfigSpace import ConfigurationSpace
    from hpbandster.optimizers.config_generators.bohb import BOHB

    space = {str(axis): list(range(count)) if count else (0.0, 1.0) for axis, count in enumerate(levels)}
    silent = logging.Logger("hpbandster", logging.CRITICAL)
    model = BOHB(ConfigurationSpace(space=space), random_fraction=RANDOM_FRACTION, logger=silent)
    for number, (loss, point) in enumerate(results, 1):
        job = {"budget": 1, "config": dict(zip(space, point, strict=True))}
        finished = SimpleNamespace(result={"loss": loss}, kwargs=job, exception=None)
        model.new_result(finished, update_model=number == len(results))
    config, info = model.get_config(1)
    return [config[name] for name in space] if info["model_based_pick"] else None


@pytest.mark.filterwarnings("ignore")  # hpbandster's own
@pytest.mark.parametrize("levels", [[0], [0, 0, 0], [2, 0], [3, 0, 2, 0], [9, 0]])
def test_the_model_proposes_what_hpbandster_does(levels):
    dice, proposed = random.Random(0), 0
    for seed in range(16):
        model = BohbModel(levels)
        for number in range(dice.choice([2 * len(levels) + 2, 15, 60])):
            point = [dice.randrange(count) if count else dice.random() for count in levels]
            if levels[0] and seed % 4 == 0:
                point[0] = int(number > 3)  # so that the good or the bad points may all agree
            model.open_points["a"] = point
            model.add_result("a", 1, math.nan if dice.random() < 0.1 else point[0] + dice.random())
        np.random.seed(seed)
        expected = hpbandsters_proposal(levels, model.results[1])
        np.random.seed(seed)
        assert model.propose() == pytest.approx(expected, abs=1e-9)
        proposed += expected is not None
    assert proposed >= 8


def test_the_model_keeps_a_bounded_sample_with_the_best_results():
    model = BohbModel(levels=[0])
    for number in range(3 * MAX_RESULTS):
        model.open_points[str(number)] = [0.5]
        model.add_result(str(number), budget=1, loss=number)
    losses = [loss for loss, _ in model.results[1]]
    assert len(losses) == MAX_RESULTS and losses[:3] == [0, 1, 2] and losses[-1] == 3 * MAX_RESULTS - 1


@pytest.mark.parametrize(
    ("value", "why"),
    [
        (tune.grid_search([1, 2]), "a/b is a grid_search"),
        (tune.sample_from(lambda: 1), "a/b is a sample_from"),
        (tune.choice([{"c": tune.uniform(0, 1)}, 2]), "a/b has options that are sampled in turn"),
    ],
)
def test_a_space_that_the_model_cannot_express_is_random_and_says_so(value, why, tmp_path, caplog):
    caplog.set_level(logging.INFO, "tune_resume")
    search = Search(tmp_path, {"x": tune.uniform(0, 1), "a": {"b": value}})
    assert len(search.suggest(3)) == 3 and search.suggester.sampler == "random"
    assert caplog.text.count(why) == 1


@pytest.mark.parametrize("options", [{"random_state": 0}, {"points_to_evaluate": [{"x": 0.5}]}])
def test_a_sampler_that_the_user_set_up_is_obeyed(options, tmp_path):
    search = Search(tmp_path, {"x": tune.uniform(0, 1)}, algorithm=BasicVariantGenerator(**options))
    [config] = search.suggest(1)
    assert search.suggester.sampler == "random"
    assert config["x"] in (0.5, np.random.default_rng(0).uniform(0, 1))


def test_sample_from_follows_the_seed_and_survives_a_resume(tmp_path):
    space = {"a": tune.sample_from(lambda: (np.random.rand(), random.random()))}
    before = np.random.get_state()[1].tolist(), random.getstate()
    search = Search(tmp_path, space, seed=3)
    configs = search.suggest(3)
    assert (np.random.get_state()[1].tolist(), random.getstate()) == before
    assert configs == Search(tmp_path, space, seed=3).suggest(3) and configs[0] != configs[1]
    search.trials[1].create_placement_group_factory()
    resumed = type(search.trials[1]).from_json_state(search.trials[1].get_json_state()[0])
    resumed.resolve_config_placeholders(search.resolvers)
    assert resumed.config != configs[1]
    restore_sampled_values(resumed)
    assert resumed.config == configs[1]


def test_a_grid_comes_in_rays_order_without_being_listed(tmp_path):
    space = {"y": tune.grid_search([1, 2]), "x": tune.grid_search(["a", "b", "c"]), "z": tune.uniform(0, 1)}
    np.random.seed(0)
    stock = Search(tmp_path, space, samples=2)
    stock.suggester.stop_redirecting()
    expected = [(trial.config, trial.experiment_tag) for trial in iter(stock.algorithm.next_trial, None)]
    np.random.seed(0)
    search = Search(tmp_path, space, samples=2)
    search.suggest(99)
    assert [(trial.config, trial.experiment_tag) for trial in search.trials] == expected

    def saved_bytes(side):
        large = Search(tmp_path, {name: tune.grid_search(list(range(side))) for name in "xyz"})
        large.suggest(2)
        return len(cloudpickle.dumps(large.algorithm.get_state()))

    assert saved_bytes(30) < 1.2 * saved_bytes(3)


def test_a_long_axis_is_read_once(tmp_path, monkeypatch):
    search = Search(tmp_path, {"x": tune.grid_search(list(range(1000)))})
    search.suggest(1)
    monkeypatch.setattr(spaces, "has_nested_domain", lambda domain: pytest.fail("it was read again"))
    assert [config["x"] for config in search.suggest(2)] == [0, 1, 2]


def test_trials_that_are_newer_than_the_snapshot_are_saved_small_and_whole(tmp_path):
    search = Search(tmp_path, EVERY_KIND, wants_model=False)
    search.suggest(41)
    forms = [(trial.trial_id, trial.get_json_state()) for trial in search.trials]

    def saved_bytes(start, stop):
        search.searcher.save(SaveSearcher({}, dict(forms[start:stop]), {}))
        assert search.resumed_with(EVERY_KIND).load().new_trials == dict(forms[start:stop])
        return (tmp_path / SEARCHER_STATE).stat().st_size

    with_one, with_all, after_a_snapshot = saved_bytes(0, 1), saved_bytes(0, 41), saved_bytes(40, 41)
    assert (with_all - with_one) / 40 < len(forms[0][1][0]) / 5
    assert after_a_snapshot < 1.1 * with_one


def test_a_changed_space_applies_to_new_trials(tmp_path, caplog):
    search = Search(tmp_path, {"x": tune.uniform(0, 1), "data": "v1"}, samples=2)
    search.suggest(3, score=lambda config: 0)
    search.resumed_with({"x": tune.uniform(100, 200), "data": "v2"}, samples=3).follow_arguments()
    assert search.suggester.model.results == {}
    *_, last_old, new = search.suggest(5)
    assert last_old["x"] < 1 and last_old["data"] == "v1" and new["x"] >= 100 and new["data"] == "v2"
    assert "x was uniform float(0, 1) and is now uniform float(100, 200); data was 'v1'" in caplog.text


def test_a_changed_grid_is_refused_with_the_difference(tmp_path):
    search = Search(tmp_path, {"x": tune.grid_search([1, 2])})
    search.suggest(1)
    with pytest.raises(CannotResume, match=r"x was .*\[1, 2\].* and is now .*\[1, 2, 3\]"):
        search.resumed_with({"x": tune.grid_search([1, 2, 3])}).follow_arguments()


def test_a_space_that_was_given_to_the_searcher_is_described_by_its_ranges():
    pytest.importorskip("optuna")
    from ray.tune.search.optuna import OptunaSearch

    def described(highest):
        searcher = OptunaSearch({"x": tune.uniform(0, highest)}, metric="loss", mode="min")
        return Suggester(SearchGenerator(searcher), seed=None, wants_model=True).own_space

    assert described(1) == described(1) != described(2)


@pytest.mark.parametrize(
    ("before", "now", "message"),
    [
        ([min, max], [sum, min, max], "had min where it now has sum"),
        ([min, max], [min], "had max where it now has no such object"),
        (np.array([16, 32]), np.array([64, 32]), "had 16 where it now has 64"),
        ([min, max], [min, max, sum], None),
        ([np.zeros(3)], [np.ones(3)], None),  # as with data that is loaded again
    ],
)
def test_objects_that_would_change_in_old_trials_are_refused(before, now, message, tmp_path):
    search = Search(tmp_path, {"x": tune.choice(list(before))})
    search.suggest(2)
    search.searcher.save(SaveSearcher({}, {}, {}))
    resumed = search.resumed_with({"x": tune.choice(list(now))})
    with pytest.raises(CannotResume, match=message) if message else nullcontext():
        assert resumed.load()


def test_a_resume_without_the_searcher_is_refused(tmp_path):
    search = Search(tmp_path, {"x": tune.uniform(0, 1)}, algorithm=SearchGenerator(TuneBOHB()))
    search.searcher.save(SaveSearcher({}, {}, {}))
    with pytest.raises(CannotResume, match="was started with another search_alg"):
        Search(tmp_path, {"x": tune.uniform(0, 1)}).searcher.load()
