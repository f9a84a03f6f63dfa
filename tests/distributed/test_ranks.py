"""`DistributedLoop` on real gloo processes. One launch carries as many runs as a kill allows."""

import datetime
import json
import shutil
import signal

import pytest

torch = pytest.importorskip("torch")

from safetensors import safe_open  # noqa: E402

from tests.distributed import programs  # noqa: E402
from tests.distributed.launch import launch, values  # noqa: E402
from tests.distributed.programs import count, in_turn, train  # noqa: E402
from tests.storage import stores  # noqa: E402
from tune_resume import (  # noqa: E402
    CannotResume,
    DistributedLoop,
    Loop,
    SaveFailed,
    StateMismatch,
    UnsavableState,
    load,
)
from tune_resume.checkpoint.manifest import read_manifest  # noqa: E402
from tune_resume.cli import main  # noqa: E402
from tune_resume.storage.path import StoragePath  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]


def run(function, *arguments, **options):
    return function, arguments, options


def launch_in_turn(size, *runs):
    """Each run's results by rank, and all warnings."""
    outcomes = launch(size, in_turn, *runs)
    by_run = list(zip(*values(outcomes), strict=True))
    return by_run, [warning for outcome in outcomes for warning in outcome.warnings]


def assert_same_end(resumed, straight, first_step):
    for found, expected in zip(resumed, straight, strict=True):
        assert found["ran"] == expected["ran"][first_step:]
        assert found["learned"] == expected["learned"]
        assert found["own"] == expected["own"]


def assert_killed(outcomes, rank):
    """The others must have noticed, and said so."""
    assert outcomes[rank].exit_code == -signal.SIGKILL
    for other in outcomes[:rank] + outcomes[rank + 1 :]:
        assert isinstance(other.error, (CannotResume, RuntimeError)), other.traceback


def assert_all_raise(results, error_class, text):
    for error in results:
        assert isinstance(error, error_class), error
        assert text in str(error)


def saved_steps(folder):
    checkpoints = sorted(folder.glob("checkpoint_*"))
    return [read_manifest(StoragePath.at(checkpoint)).training_iteration for checkpoint in checkpoints]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Unbroken runs on two ranks: their folders' parent, and their results."""
    root = tmp_path_factory.mktemp("straight")
    (ddp, fsdp), warnings = launch_in_turn(
        2, run(train, root / "ddp", "ddp"), run(train, root / "fsdp", "fsdp")
    )
    assert not warnings
    for first, second in (ddp, fsdp):
        assert first["learned"] == second["learned"]
        assert first["own"]["state"] != second["own"]["state"]
    return root, {"ddp": ddp, "fsdp": fsdp}


def extra(*arguments):
    return pytest.param(*arguments, marks=pytest.mark.extra)


@pytest.mark.parametrize(
    ("how", "fault", "first_step"),
    [
        ("ddp", ("kill", 0, 3), 3),
        ("fsdp", ("kill_in_a_file", 1, 2), 2),
        extra("ddp", ("kill_in_a_file", 1, 5), 5),
        extra("ddp", ("kill_before_commit", 0, 0), 0),
        extra("fsdp", ("kill", 1, 5), 5),
        extra("fsdp", ("kill_before_commit", 0, 3), 3),
        extra("fsdp", ("kill_after_commit", 0, 3), 4),
    ],
)
def test_all_ranks_go_on_exactly_after_one_is_killed(finished, tmp_path, how, fault, first_step):
    assert_killed(launch(2, train, tmp_path, how, fault=fault), fault[1])
    assert max(saved_steps(tmp_path), default=0) == first_step  # an unfinished save is no checkpoint
    outcomes = launch(2, train, tmp_path, how)
    assert_same_end(values(outcomes), finished[1][how], first_step)
    assert not outcomes[0].warnings + outcomes[1].warnings
    assert not list(tmp_path.glob(".writing-*"))


@pytest.mark.extra
def test_a_kill_in_a_background_save(finished, tmp_path):
    outcomes = launch(2, train, tmp_path, "fsdp", fault=("kill_in_a_file", 1, 3), save_every_s=0)
    assert_killed(outcomes, 1)
    first_step = saved_steps(tmp_path)[-1]
    assert first_step in (2, 3)  # the save of step 2 may still have been under way
    assert_same_end(
        values(launch(2, train, tmp_path, "fsdp", save_every_s=0)), finished[1]["fsdp"], first_step
    )


@pytest.mark.soak
@pytest.mark.parametrize(("how", "save_every_s"), [("ddp", None), ("fsdp", 0)])
def test_kills_at_random_moments(tmp_path, how, save_every_s):
    steps, folder = 120, tmp_path / "killed"
    straight = values(launch(2, train, tmp_path / "straight", how, steps))
    for kill in range(10):
        fault = ("kill_soon", kill % 2, max(saved_steps(folder), default=0) + 1)
        assert_killed(launch(2, train, folder, how, 10_000, fault, save_every_s), kill % 2)
    first_step = saved_steps(folder)[-1]
    assert 0 < first_step < steps
    assert_same_end(values(launch(2, train, folder, how, steps)), straight, first_step)


@pytest.mark.extra
def test_four_ranks(finished, tmp_path):
    assert_killed(launch(4, train, tmp_path / "ddp", "ddp", fault=("kill_in_a_file", 2, 3)), 2)
    shutil.copytree(finished[0] / "fsdp", tmp_path / "from_two")
    (ddp, resumed_ddp, hsdp, _, resumed_hsdp, grown, _), warnings = launch_in_turn(
        4,
        run(train, tmp_path / "straight_ddp", "ddp"),
        run(train, tmp_path / "ddp", "ddp"),
        run(train, tmp_path / "straight_hsdp", "hsdp"),
        run(train, tmp_path / "hsdp", "hsdp", 3),
        run(train, tmp_path / "hsdp", "hsdp"),
        run(train, tmp_path / "from_two", "fsdp", 8),
        run(train, tmp_path / "static", "ddp_static", 1),
    )
    assert_same_end(resumed_ddp, ddp, 3)
    assert_same_end(resumed_hsdp, hsdp, 3)
    assert stored_bytes(tmp_path / "hsdp/checkpoint_000005", "model.4.weight") == 33 * 17 * 4

    rows = [row for rank in grown for batch in rank["own"]["state"]["rows"][6:] for row in batch]
    assert sorted(rows) == list(range(programs.ROWS))  # the new ranks share one whole epoch
    assert len({rank["own"]["next"] for rank in grown}) == 4
    assert any("was saved on 2 ranks, and this run has 4" in warning for warning in warnings)
    inexact = [warning for warning in warnings if "last bits" in warning]
    assert len(inexact) == 4
    assert all("static_graph=True" in warning for warning in inexact)


def test_all_ranks_fall_back_if_one_ranks_file_is_damaged(finished, tmp_path, capsys):
    folder = shutil.copytree(finished[0] / "fsdp", tmp_path / "run")
    assert main(["audit", str(folder)]) == 0
    file = folder / "checkpoint_000005/tune_resume/rank-1/arrays-0.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert main(["audit", str(folder), "--json"]) == 1
    assert "rank-1/arrays-0.safetensors has hash" in capsys.readouterr().out

    outcomes = launch(2, train, folder, "fsdp")
    assert_same_end(values(outcomes), finished[1]["fsdp"], 5)
    assert (folder / "damaged_checkpoint_000005").is_dir()
    for outcome in outcomes:
        (warning,) = outcome.warnings
        assert "rank-1/arrays-0.safetensors has hash" in warning


@pytest.mark.extra
def test_a_kill_and_a_damaged_file_on_an_object_store(finished, tmp_path):
    with stores.running("s3", tmp_path) as port:
        options = f"scheme=http&region=us-east-1&endpoint_override=127.0.0.1:{port}"
        address = f"s3://dummy:dummy@{stores.BUCKET}/run?{options}"
        folder = StoragePath.at(address)
        assert_killed(launch(2, train, address, "fsdp", fault=("kill_in_a_file", 1, 4)), 1)
        file = folder / "checkpoint_000003/tune_resume/rank-1/arrays-0.safetensors"
        file.write(file.read()[:-1] + b"?")

        assert_same_end(values(launch(2, train, address, "fsdp")), finished[1]["fsdp"], 3)
        assert "damaged_checkpoint_000003.txt" in folder.names()
        load(address, model=(net := programs.network()))
    assert [weight.tolist() for weight in net.parameters()] == finished[1]["fsdp"][0]["learned"]["weights"]


def test_what_goes_wrong_on_one_rank_is_raised_on_all(finished, tmp_path):
    one, two = torch.zeros(1), torch.zeros(2)
    results, _ = launch_in_turn(
        2,
        run(train, tmp_path / "full", "ddp", fault=("fill_disk", 1, 2)),
        run(train, tmp_path / "full", "ddp"),
        run(train, tmp_path / "background", "ddp", fault=("fill_disk", 1, 2), save_every_s=0),
        run(train, tmp_path / "iterator", "ddp", fault=("keep_an_iterator", 1, 1)),
        run(train, tmp_path / "no_folder", "ddp", fault=("report_no_folder", 1, 1)),
        run(count, tmp_path / "number", best=[[], 0.5]),
        run(count, tmp_path / "shapes", weights=[one, one]),
        run(count, tmp_path / "shapes", weights=[one, two]),
        run(count, tmp_path / "counts", [2, 3]),
        run(count, [tmp_path / "a", tmp_path / "b"]),
        run(programs.with_own_files, tmp_path / "clash", "weights"),
        run(programs.with_unreduced_gradients, tmp_path / "unreduced"),
        run(programs.with_shards_on_one_rank, tmp_path / "half"),
    )
    full, after, background, iterator, no_folder, number, _, shapes, counts, folders, *rest = results
    assert_all_raise(full + background, SaveFailed, "No space left on device")
    assert "(on rank 1)" in str(full[0])
    assert_same_end(after, finished[1]["ddp"], 2)
    assert_all_raise(iterator, UnsavableState, "state.lines is a live iterator")
    assert_all_raise(no_folder, Exception, "is not a folder")
    assert_all_raise(number, UnsavableState, "best=0.5 is a plain value")
    assert_all_raise(shapes, StateMismatch, "weights is float32 [1] in the checkpoint, float32 [2] now")
    assert_all_raise(counts, CannotResume, "different numbers of steps, [2, 3]")
    assert_all_raise(folders, CannotResume, "Rank 1 does not see rank 0's files")
    clash, unreduced, half = rest
    assert_all_raise(clash, SaveFailed, "Two ranks saved different files as 'weights'")
    assert_all_raise(unreduced, UnsavableState, "gradients that FSDP has not reduced")
    assert_all_raise(half, UnsavableState, "Track it on every rank")
    assert not list(tmp_path.glob("*/.writing-*"))


def test_the_timer_own_files_and_a_plain_loop_on_every_rank(tmp_path):
    (_, _, files, plain), warnings = launch_in_turn(
        2,
        run(programs.with_clocks_that_disagree, tmp_path / "timer"),
        *[run(programs.with_own_files, tmp_path / "files", "part-{rank}")] * 2,
        run(programs.count_with_plain_loop, tmp_path / "plain"),
    )
    assert sorted(path.name[-1] for path in (tmp_path / "timer").glob("checkpoint_*")) == ["0", "1"]
    assert saved_steps(tmp_path / "timer") == [3, 5]
    assert files == ({"same": "on all ranks", "part-0": "rank 0", "part-1": "rank 1"},) * 2
    assert_all_raise(plain[1:], CannotResume, "use DistributedLoop on every rank")
    assert [warning[:27] for warning in warnings] == ["This Loop is on rank 1 of 2"]


@pytest.mark.extra
def test_many_weights_a_frozen_layer_and_gradients_between_steps(tmp_path):
    many = programs.with_many_weights
    (straight, _), _ = launch_in_turn(2, run(many, tmp_path / "a", 4), run(many, tmp_path / "b", 3))
    (frozen,) = (tmp_path / "b/checkpoint_000002").rglob("setup-*")
    assert frozen.stat().st_nlink > 1  # it is the pool's copy
    frozen.write_bytes(b"cut")
    outcomes = launch(2, many, tmp_path / "b", 4)
    assert tuple(values(outcomes)) == straight
    assert all("setup rebuilt it" in outcome.warnings[0] for outcome in outcomes)


@pytest.mark.parametrize("size", [1, extra(3)])
def test_another_number_of_ranks(finished, tmp_path, size):
    root, straight = finished
    launch_in_turn(2, run(programs.with_a_stage_on_each_rank, tmp_path / "stages"))
    (ddp, fsdp, sharded, joined, stages), warnings = launch_in_turn(
        size,
        run(train, shutil.copytree(root / "ddp", tmp_path / "ddp"), "ddp"),
        run(train, shutil.copytree(root / "fsdp", tmp_path / "fsdp"), "fsdp"),
        run(train, tmp_path / "sharded", "fsdp", 0, start_from=root / "ddp"),
        run(train, tmp_path / "joined", "ddp", 0, start_from=root / "fsdp"),
        run(programs.with_a_stage_on_each_rank, tmp_path / "stages"),
    )
    for results, how in ((ddp, "ddp"), (fsdp, "fsdp"), (sharded, "ddp"), (joined, "fsdp")):
        assert [result["learned"] for result in results] == [straight[how][0]["learned"]] * size
    named = [warning for warning in warnings if "cannot be exact" in warning]
    assert len(named) == 2
    for text in ("random numbers", "data, which starts its epoch again", "state.losses", "noise"):
        assert text in named[1]
    assert "weight" not in named[1].partition("cannot be exact")[2]
    assert_all_raise(stages, StateMismatch, "hold different weights (stage.weight, stage.bias)")


def stored_bytes(checkpoint, name):
    """Of an array, over all of the checkpoint's files."""
    total = 0
    for path in checkpoint.rglob("*.safetensors"):
        with safe_open(path, "np") as file:
            total += file.get_tensor(name).nbytes if name in set(file.keys()) else 0
    return total


@pytest.mark.parametrize(("how", "name"), [("ddp", "model.module.4.weight"), ("fsdp", "model.4.weight")])
def test_load_fills_a_plain_model_in_one_process(finished, how, name):
    root, straight = finished
    net = programs.network()
    optimizer = torch.optim.Adam(net.parameters())
    load(root / how, model=net, optimizer=optimizer)
    assert not torch.distributed.is_initialized()
    assert programs.learned(net, optimizer) == straight[how][0]["learned"]
    assert type(net) is torch.nn.Sequential
    assert net(torch.ones(2, 6)).shape == (2, 1)

    checkpoint = root / how / "checkpoint_000005"
    assert read_manifest(StoragePath.at(checkpoint)).pickled == []
    assert stored_bytes(checkpoint, name) == 33 * 17 * 4
    assert all(file.stat().st_size > 2000 for file in checkpoint.rglob("arrays-0.safetensors"))


def test_load_unpickles_only_when_allowed(tmp_path):
    saved, days = [datetime.date(2030, 1, 2)], []
    values(launch(2, count, tmp_path, days=[saved, saved]))
    with pytest.raises(StateMismatch, match=r"days\[0\] is pickled"):
        load(tmp_path, days=days)
    assert days == []
    load(tmp_path, days=days, allow_pickle=True)
    assert days == saved


def test_inspect_and_gc(finished, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    folder = shutil.copytree(finished[0] / "fsdp", tmp_path / "run")
    assert main(["inspect", str(folder / "checkpoint_000005")]) == 0
    lines = [" ".join(line.replace("│", " ").split()) for line in capsys.readouterr().out.splitlines()]
    assert "ranks 2" in lines
    assert any(line.startswith("model.4.weight float32 [17, 33], in 2 shards 2.2 kB") for line in lines)
    assert any(line.startswith("state.losses (rank 1)") for line in lines)
    assert not any(line.startswith("model.4.weight (rank 1)") for line in lines)

    assert main(["gc", str(folder), "--keep-best", "0", "--apply"]) == 0
    assert saved_steps(folder) == [6]
    capsys.readouterr()
    assert main(["audit", str(folder), "--json"]) == 0
    assert not json.loads(capsys.readouterr().out)["findings"]


def test_a_plain_loop_does_not_resume_as_if_it_were_all_ranks(finished, tmp_path):
    with pytest.raises(CannotResume, match="saved by 2 ranks together"):
        Loop(shutil.copytree(finished[0] / "ddp", tmp_path / "run")).restore()


def test_a_launched_rank_needs_its_process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(CannotResume, match="init_process_group"):
        DistributedLoop(tmp_path)
