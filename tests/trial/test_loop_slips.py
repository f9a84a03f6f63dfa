"""Mistakes with `Loop` that would give a wrong number in silence, and the way out that each message names."""

import random
import re
import signal
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest

from tune_resume import CannotResume, CheckpointDamaged, Loop, StateMismatch, UnsavableState, batches, load
from tune_resume.checkpoint.manifest import read_manifest
from tune_resume.storage.path import StoragePath


def test_a_rebound_variable_is_named_at_once_and_again_at_a_resume(tmp_path, warned):
    def train(steps):
        params = initial = {"w": 0}
        loop = Loop(tmp_path, params=params)
        for _ in loop.steps(steps):
            params = {"w": params["w"] + 1}
        return initial

    train(3)
    assert warned().count("The variable params now holds another object") == 1
    train(3)  # it runs no step
    assert "When this checkpoint was saved: The variable params" in warned()


def test_a_rebound_attribute_is_named(tmp_path, warned):
    agent = SimpleNamespace(weights=np.zeros(1))
    for _ in Loop(tmp_path, weights=agent.weights).steps(1):
        agent.weights = agent.weights + 1
    assert "The variable agent.weights" in warned()


def test_a_value_in_loop_state_may_be_rebound(tmp_path, warned):
    def train(steps):
        loop = Loop(tmp_path)
        loop.state["params"] = {"w": 0}
        for _ in loop.steps(steps):
            loop.state["params"] = {"w": loop.state["params"]["w"] + 1}
        return loop.state["params"]

    assert [train(2), train(5), warned()] == [{"w": 2}, {"w": 5}, ""]


def test_a_wrapper_or_a_temporary_variable_is_no_rebinding(tmp_path, warned):
    model, members = [0], {"first": [0], "second": [0]}
    loop = Loop(tmp_path, model=model)
    for name, member in members.items():
        loop.track(**{name: member})
    model = SimpleNamespace(inner=model)
    for _ in loop.steps(2):
        member = model.inner
        member[0] += 1
    assert warned() == ""


def train_with_torch(folder, steps, tracked, momentum=0.9, schedule=True, **options):
    torch = pytest.importorskip("torch")  # the environments of `make compat` have none

    loop = Loop(folder, **options)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=momentum)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2) if schedule else None
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    loop.track(**{name: objects[name] for name in tracked.split()})
    for _ in loop.steps(steps):
        optimizer.zero_grad()
        model(torch.randn(2)).sum().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return model.weight.tolist()


def test_an_untracked_optimizer_or_scheduler_is_named(tmp_path, warned):
    train_with_torch(tmp_path / "a", 1, "model", schedule=False)
    assert "Add loop.track(optimizer=optimizer)" in warned()
    train_with_torch(tmp_path / "b", 2, "model optimizer")
    assert warned().count("Add loop.track(scheduler=scheduler)") == 1
    train_with_torch(tmp_path / "a", 2, "model optimizer", schedule=False, allow_missing=["optimizer"])
    assert "When this checkpoint was saved: optimizer trains" in warned()

    train_with_torch(tmp_path / "no state", 2, "model", momentum=0, schedule=False)
    train_with_torch(tmp_path / "accepted", 2, "model", not_saved=["optimizer", "scheduler"])
    everything = "model optimizer scheduler"
    train_with_torch(tmp_path / "c", 3, everything)
    assert train_with_torch(tmp_path / "c", 6, everything) == train_with_torch(tmp_path / "d", 6, everything)
    assert warned() == ""


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: np.random.default_rng(0), lambda rng: rng.random()),
        (lambda: np.random.RandomState(0), lambda rng: rng.rand()),
        (lambda: random.Random(0), lambda rng: rng.random()),
        (lambda: batches([1, 2, 3]), next),
        (
            lambda: pytest.importorskip("torch").Generator(),
            lambda rng: sys.modules["torch"].rand(1, generator=rng),
        ),
        (lambda: pytest.importorskip("torch").nn.Linear(1, 1), lambda net: net.reset_parameters()),
    ],
    ids=["Generator", "RandomState", "Random", "batches", "torch.Generator", "module"],
)
def test_an_untracked_object_that_a_step_changes_is_named(tmp_path, warned, make, change):
    def train(folder, tracked=False, **options):
        loop, used, unused = Loop(tmp_path / folder, **options), make(), make()
        holder = SimpleNamespace(used=used, unused=unused)
        if tracked:
            loop.track(holder=holder)
        for _ in loop.steps(2):
            change(used)

    train("untracked")
    assert re.findall(r"A step has changed (\S+),", warned()) == ["used"]
    train("tracked", tracked=True)
    train("accepted", not_saved=["used"])
    assert warned() == ""


def test_a_wrapper_of_a_tracked_model_and_the_global_generators_are_not_untracked(tmp_path, warned):
    torch = pytest.importorskip("torch")
    loop = Loop(tmp_path, model=(model := torch.nn.Linear(1, 1)))
    wrapper, lazy = torch.nn.Sequential(model), torch.nn.LazyLinear(1)
    in_torch, in_numpy = torch.manual_seed(0), np.random.mtrand._rand
    for _ in loop.steps(2):
        wrapper[0].reset_parameters()
        torch.rand(1, generator=in_torch), in_numpy.rand(), lazy.eval()
    assert warned() == ""


def test_odd_variables_and_a_generator_that_each_step_seeds_raise_nothing(tmp_path, warned):
    torch = pytest.importorskip("torch")
    shadowing, numbered, seeded = torch.nn.Module(), SimpleNamespace(), torch.Generator()
    shadowing.buffers, vars(numbered)[1] = [], "cat"
    for step in Loop(tmp_path).steps(2):
        torch.rand(1, generator=seeded.manual_seed(step))
    assert warned() == ""


def test_an_evaluation_between_two_phases_is_no_change(tmp_path, warned):
    def train(steps):
        loop = Loop(tmp_path, model=(model := pytest.importorskip("torch").nn.Linear(1, 1)))
        for count in (1, steps):
            for _ in loop.steps(count):
                model.train()
            model.eval()
        return loop.iteration

    assert (train(2), train(3), warned()) == (2, 3, "")


def decay(settings):
    settings["lr"] *= 0.1


@pytest.mark.parametrize("stops_at", [2, 3])
@pytest.mark.parametrize(
    ("between", "changed"),
    [
        (decay, "settings.lr"),
        (lambda settings: settings["weights"].fill(0), "settings.weights"),
        (lambda settings: np.random.rand(), "the global random generators"),
        (lambda settings: settings.update(lr=0.5), None),
    ],
    ids=["decay", "array", "draw", "repeatable"],
)
def test_code_between_two_phases_is_exact_or_named(tmp_path, warned, between, changed, stops_at):
    def train(folder, steps, guarded=False):
        loop = Loop(tmp_path / folder, settings=(settings := {"lr": 1.0, "weights": np.zeros(2)}))
        for _ in loop.steps(2):
            settings["weights"] += settings["lr"] * np.random.rand(2)
        if not guarded or loop.iteration == 2:
            between(settings)
        for _ in loop.steps(steps):
            settings["weights"] += settings["lr"] * np.random.rand(2)
        return settings["weights"].tolist()

    straight = train("straight", 5)
    train("guarded", stops_at, guarded=True)
    assert (train("guarded", 5, guarded=True), warned()) == (straight, "")
    train("resumed", stops_at)
    if changed and stops_at == 3:
        assert train("resumed", 5) != straight
        assert f"between the restore and step 3 has changed {changed}." in warned()
    else:
        assert (train("resumed", 5), warned()) == (straight, "")


def test_a_draw_after_an_explicit_restore_is_named_at_a_resume(tmp_path, warned):
    def train(steps):
        (loop := Loop(tmp_path)).restore()
        random.random()
        list(loop.steps(steps))
        return warned()

    assert train(2) == "" and "step 2 has changed the global random generators" in train(4)


def test_a_batch_that_is_taken_before_its_step_is_named_at_a_resume(tmp_path, warned):
    def train(steps):
        loop = Loop(tmp_path, data=(data := batches([1, 2, 3])))
        list(zip(data, loop.steps(steps), strict=False))
        return warned()

    assert train(2) == "" and "A batch was taken from data before the restore" in train(4)


def test_another_seed_or_config_on_an_old_folder_is_named(tmp_path, warned):
    def run(folder="a", **options):
        return list(Loop(tmp_path / folder, **options).steps(2))

    config = {"lr": 0.1, "missing": [float("nan")]}
    run(seed=3, config=config), run(seed=3, config=config), run(config=config)
    assert warned() == ""
    run(seed=4, config=config)
    assert "(seed 3 -> 4, which is ignored)" in warned()
    run(seed=3, config={**config, "lr": 0.5})
    assert "(config['lr'] 0.1 -> 0.5)" in warned()
    assert (run("b", seed=4), warned()) == ([0, 1], "")


def test_nan_in_the_config_does_not_make_it_another_config(tmp_path):
    def run(drawn_by_setup):
        model = {"offset": drawn_by_setup}
        list(Loop(tmp_path, config={"missing": float("nan")}, model=model).steps(1))
        return model["offset"]

    assert [run(0.25), run(0.75)] == [0.25, 0.25]


def progress_bar(items):
    for item in items:  # noqa: UP028  (as tqdm does it)
        yield item


@pytest.mark.parametrize("wrap", [iter, progress_bar])
@pytest.mark.parametrize("every_s", [None, 1e-9])
def test_steps_after_an_exception_undoes_the_half_done_step(tmp_path, warned, wrap, every_s):
    def train(folder, raises_at):
        loop = Loop(tmp_path / folder, save_every_s=every_s, draws=(draws := []))
        for attempt in range(2):
            try:
                for step in wrap(loop.steps(6)):
                    draws.append(np.random.random())
                    if (attempt, step) == (0, raises_at):
                        loop.state["half done"] = True
                        raise KeyboardInterrupt
            except KeyboardInterrupt:
                loop.state["batch size"] = 8
        return draws, loop.state

    straight, _ = train("straight", None)
    assert train("interrupted", 4) == (straight, {"batch size": 8})
    assert "Step 4 ended in an exception" in warned()


def test_what_is_changed_after_an_exception_and_a_restore_stays(tmp_path):
    loop = Loop(tmp_path, seen=(seen := []))
    with suppress(ZeroDivisionError):
        for step in loop.steps(3):
            seen += [step]
            seen += [1 / (1 - step)]
    loop.restore()
    seen.append("changed")
    seen.extend(loop.steps(3))
    assert seen == [0, 1, "changed", 1, 2]


@pytest.mark.parametrize("every_s", [None, 1e-9])
def test_a_retry_that_changes_a_tracked_object_gets_past_the_step(tmp_path, warned, every_s):
    loop = Loop(tmp_path, save_every_s=every_s, settings=(settings := {"batch": 64}), seen=(seen := []))
    for _ in range(4):
        try:
            for step in loop.steps(3):
                if step and settings["batch"] > 16:
                    raise MemoryError
                seen.append(settings["batch"])
        except MemoryError:
            settings["batch"] //= 2
    assert seen == [64, 16, 16]
    assert "Step 1 did not reach the end" in warned()


@pytest.mark.parametrize(("failures", "restores", "repeats"), [(10, False, 0), (11, False, 1), (11, True, 0)])
def test_a_step_that_keeps_raising_is_undone_ten_times(tmp_path, failures, restores, repeats):
    loop = Loop(tmp_path, seen=(seen := []))
    for attempt in range(failures + 1):
        if restores:
            loop.restore()
        with suppress(ConnectionError):
            for step in loop.steps(3):
                seen.append(step)
                if step == 1 and attempt < failures:
                    raise ConnectionError
        loop.state["attempts"] = attempt
    assert seen == [0, 1, *[1] * repeats, 2]


def test_an_exception_with_no_checkpoint_to_go_back_to_is_a_warning(tmp_path, warned):
    loop = Loop(tmp_path)
    with suppress(ZeroDivisionError):
        for step in loop.steps(2):
            loop.state["inverse"] = 1 / step
    assert list(loop.steps(2)) == [0, 1] and "Step 0 did not reach the end" in warned()


@pytest.mark.parametrize("wrap", [iter, progress_bar])
@pytest.mark.parametrize("reports", [False, True])
def test_steps_after_a_break_undoes_nothing(tmp_path, warned, wrap, reports):
    loop = Loop(tmp_path, seen=(seen := []))
    for step in wrap(loop.steps(4)):
        seen.append(step)
        if step == 1:
            break
    seen.append("second phase")
    if reports:
        loop.report({})
    seen.extend(loop.steps(4))
    if reports:
        assert (seen, warned()) == ([0, 1, "second phase", 2, 3], "")
    else:
        assert seen == [0, 1, "second phase", 1, 2, 3] and "Step 1 did not reach the end" in warned()


@pytest.mark.parametrize(("every_s", "saved"), [(300, 0), (None, 4)])
def test_a_break_says_which_steps_the_timer_has_not_saved(tmp_path, warned, every_s, saved):
    loop = Loop(tmp_path, save_every_s=every_s)
    for step in loop.steps(9):
        if step == 4:
            break
    assert ("A rerun repeats the steps from 0 on" in warned()) == (saved == 0)
    list(loop.steps(4))  # it must not save the step that broke
    (again := Loop(tmp_path)).restore()
    assert again.iteration == saved


SCRIPT = """
import sys
from tune_resume import Loop
seen = []
for step in Loop(sys.argv[1], seen=seen).steps(4):
    seen.append(step)
    if step == 2:
        print("waiting", flush=True)
        input()
"""


def test_a_live_script_keeps_others_out_and_a_killed_one_does_not(tmp_path):
    def train(folder):
        for step in Loop(folder, seen=(seen := [])).steps(4):
            seen.append(step)
        return seen

    folder = tmp_path / "shared"
    command = [sys.executable, "-c", SCRIPT, str(folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as script:
        assert script.stdout.readline() == "waiting\n"
        with pytest.raises(CannotResume, match=f"in use by another script \\(process {script.pid} "):
            train(folder)
        assert train(tmp_path / "another") == [0, 1, 2, 3]
        Loop(folder, seen=(only_read := [])).restore()
        assert only_read == [0, 1]
        script.kill()
    assert script.returncode == (1 if sys.platform == "win32" else -signal.SIGKILL)
    assert train(folder) == [0, 1, 2, 3]
    assert not (folder / "tune_resume/driver.json").exists()


def test_a_new_loop_in_the_process_takes_over_and_the_old_one_stops(tmp_path):
    old = Loop(tmp_path).steps(9)
    assert [next(old), next(old)] == [0, 1]
    assert list(Loop(tmp_path).steps(4)) == [1, 2, 3]
    with pytest.raises(CannotResume, match="Another Loop has saved"):
        next(old)
    assert list(Loop(tmp_path).steps(5)) == [4]


def test_of_two_loops_that_only_report_the_later_one_to_save_stops(tmp_path):
    first, second = Loop(tmp_path), Loop(tmp_path)
    first.restore(), second.restore()
    first.report({})
    with pytest.raises(CannotResume, match="Another Loop has saved"):
        second.report({})
    first.report({})


def test_a_misspelt_option_or_name_is_pointed_out(tmp_path, warned):
    Loop(tmp_path, not_save=["env"])
    assert "Did you mean not_saved?" in warned()
    with pytest.raises(UnsavableState):
        Loop(tmp_path, save_every=60)
    assert "Did you mean save_every_s?" in warned()
    agent = SimpleNamespace(cache=[], weights=[])
    list(Loop(tmp_path / "a", not_saved=["agent.cach"], agent=agent).steps(2))
    assert warned() == "not_saved lists 'agent.cach', which names nothing. Did you mean 'agent.cache'?"
    list(Loop(tmp_path / "b", not_saved=["agent.cache", "agent.later"], agent=agent, seeds=[1]).steps(1))
    Loop(tmp_path).track(not_save=[])
    assert warned() == ""


def test_a_tensor_of_one_element_is_reported_as_a_number(tmp_path):
    torch = pytest.importorskip("torch")  # the environments of `make compat` have none

    loop = Loop(tmp_path)
    loop.restore()
    loop.report(
        {"loss": torch.tensor([0.5]), "each": torch.ones(2), "nested": {"loss": torch.tensor([0.25])}}
    )
    result = read_manifest(StoragePath.at(tmp_path / "checkpoint_000000")).result
    assert (result["loss"], result["each"], result["nested"]) == (0.5, [1, 1], {"loss": 0.25})


def test_load_takes_a_runs_folder_and_says_where_a_frameworks_files_are(tmp_path):
    loop = Loop(tmp_path / "runs/a", seen=(seen := []))
    seen.extend(loop.steps(3))
    load(tmp_path / "runs/a", seen=(loaded := []))
    assert loaded == [0, 1, 2]
    with pytest.raises(CheckpointDamaged, match=r"pass the folder of one, such as \S*runs/a,"):
        load(tmp_path / "runs", seen=[])
    (own := tmp_path / "own").mkdir()
    (own / "last.ckpt").write_text("weights")
    loop.report({}, folder=own)
    with pytest.raises(StateMismatch, match=r"files of its own there, such as last\.ckpt"):
        load(tmp_path / "runs/a", model=[])


def test_inside_tune_a_step_that_raised_is_undone_and_each_step_is_reported_once(tmp_path, monkeypatch):
    reported = []
    trial = SimpleNamespace(
        trial_id="a",
        config={},
        folder=StoragePath.at(tmp_path),
        pool=None,
        checkpoint=None,
        highest_checkpoint_number=-1,
        report=lambda result, checkpoint: reported.append((result["training_iteration"], result["total"])),
    )
    monkeypatch.setattr("tune_resume.loop.current_tune_trial", lambda: trial)
    loop = Loop(total=(total := np.zeros(1)))
    for attempt in range(2):
        with suppress(MemoryError):
            for step in loop.steps(3):
                total += 1
                if (attempt, step) == (0, 1):
                    raise MemoryError
                loop.report({"total": total})
    assert reported == [(1, 1), (2, 2), (3, 3)]
