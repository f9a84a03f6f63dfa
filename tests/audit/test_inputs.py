"""Folders and files as people really have them."""

import json
import math
import os
import shutil
import subprocess
import sys
import unicodedata

import pytest

from tests.audit.folders import (
    SAMPLES,
    WINNER,
    audit,
    contents,
    cut,
    found,
    messages,
    plain_trial,
    run,
    sample,
    save,
)
from tune_resume import __version__
from tune_resume.audit.read import files
from tune_resume.audit.read.logs import read_log
from tune_resume.storage.path import StoragePath

BY_LOSS = ("--metric", "loss", "--mode", "min")
TABLE = "loss,done,training_iteration,trial_id\n1.5,False,1,ab\n0.5,False,2,ab\n0.25,True,3,ab\n"


def rewrite(folder, change):
    for file in folder.rglob("*"):
        if file.suffix in (".json", ".jsonl", ".csv", ".txt"):
            file.write_bytes(change(file.read_bytes()))


def essentials(report):
    trials = [(trial["trial_id"], trial["status"], trial["last_iteration"]) for trial in report["trials"]]
    return sorted(trials), found(report), report["experiments"][0]["best"]["trial_id"]


@pytest.mark.parametrize("name", ["healthy", "assertion"])
@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\r\n", b"\n").replace(b"\n", b"\r\r\n"),
        lambda data: b"\xef\xbb\xbf" + data.rstrip(),
        lambda data: data.replace(b"/srv/ray_results/", b"C:\\\\Users\\\\x\\\\").replace(
            b"/Agent", b"\\\\Agent"
        ),
    ],
    ids=["crlf", "crcrlf", "bom", "windows-paths"],
)
@pytest.mark.parametrize("only_csv", [False, True])
def test_a_copy_through_windows_gives_the_same_audit(tmp_path, name, change, only_csv):
    star = "" if os.name == "nt" else " *"  # Windows allows none in a name
    folder = sample(name, tmp_path / f"résultats [copy] (2){star}")
    rewrite(folder, change)
    for log in folder.glob("*/result.json") if only_csv else ():
        log.unlink()
    assert essentials(audit(folder, *BY_LOSS)) == essentials(audit(SAMPLES / f"ray08-bohb-{name}", *BY_LOSS))


def test_renamed_trial_folders_keep_their_records(finished):
    before = essentials(audit(finished))
    (finished / f"Train_{WINNER}").rename(finished / unicodedata.normalize("NFD", "thé best [1]"))
    assert essentials(audit(finished)) == before


@pytest.mark.parametrize(
    "table",
    [
        TABLE,
        TABLE.replace(",", ";"),
        TABLE.replace(",", ";").replace(".", ","),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", ", "),
        TABLE.upper().replace("AB", "ab"),
        TABLE.replace("\n", ",\n") + ",,,,\n",
        TABLE.replace(",3,", ",3.0,"),
        TABLE.replace("\n0.5", "\n" + TABLE.splitlines()[0] + "\n0.5"),
        TABLE.replace("1,ab", '1,"a\nb"'),
    ],
)
def test_a_table_saved_again_reads_the_same(tmp_path, table):
    (tmp_path / "progress.csv").write_text(table)
    report = audit(tmp_path, *BY_LOSS)
    assert essentials(report) == ([("ab", "TERMINATED", 3)], set(), "ab")
    assert report["experiments"][0]["best"]["score"] == 0.25


@pytest.mark.parametrize(
    ("data", "code", "said"),
    [
        (("My results\n" + TABLE).encode(), "log-damaged", "line 1, which must be the header"),
        (TABLE.encode("utf-16"), "log-damaged", "in UTF-8"),
        (TABLE[:-8].encode(), "log-damaged", "line 4 has 2 fields, and the header 4"),
        (TABLE.replace(",", "\t").replace(".", ",").encode(), "metric-nan", "loss is '0,25'"),
    ],
)
def test_an_ambiguous_table_gets_its_cause_named(tmp_path, data, code, said):
    (tmp_path / "progress.csv").write_bytes(data)
    assert said in messages(audit(tmp_path, *BY_LOSS), code)


def test_an_id_that_a_spreadsheet_took_for_a_number_comes_from_the_folder(tmp_path):
    (tmp_path / "Train_12e00005_1").mkdir()
    (tmp_path / "Train_12e00005_1/progress.csv").write_text(TABLE.replace("ab", "1.20E+06"))
    assert audit(tmp_path)["trials"][0]["trial_id"] == "12e00005"


def test_a_log_cut_at_any_byte_yields_its_last_complete_row(tmp_path):
    log = plain_trial(tmp_path, 1, 2, 3) / "result.json"
    complete = log.read_bytes()
    for size in range(0, len(complete), 3):
        log.write_bytes(part := complete[:size])
        report = audit(tmp_path)
        assert report["trials"][0]["last_iteration"] == (part.count(b"}") or None)
        is_torn = part.count(b"{") > part.count(b"}")
        assert found(report) == ({("log-damaged", None)} if is_torn else set())


def test_rows_are_not_lost_between_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CHUNK", 100)
    log = plain_trial(tmp_path, *range(1, 50)) / "result.json"
    log.write_text(log.read_text().replace('"training_iteration": 40}', '"training_iteration": 40'))
    report = audit(tmp_path)
    assert report["trials"][0]["last_iteration"] == 49
    assert [finding["message"] for finding in report["findings"]] == ["result.json line 40 is not valid JSON"]


@pytest.mark.parametrize(
    "value",
    [2**70 + 1, "\udce9", math.inf, json.loads("[" * 300 + "]" * 300)],
    ids=["long", "surrogate", "inf", "deep"],
)
def test_whatever_pythons_json_writes_is_read_as_it_was(tmp_path, value):
    plain_trial(tmp_path, 1, {"i": 2, "config": {"x": value}})
    log = read_log(StoragePath.at(tmp_path / "result.json"), "loss")
    assert (list(log.iterations), log.last_result["config"], log.damage) == ([1, 2], {"x": value}, None)


def test_an_empty_result_json_gives_way_to_the_table(tmp_path):
    (plain_trial(tmp_path) / "progress.csv").write_text(TABLE)
    report = audit(tmp_path)
    assert (report["trials"][0]["last_iteration"], found(report)) == (3, {("log-damaged", "ab")})


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[" * 200_000, "nested more deeply"),
        ("x" * (files.MAX_LINE + files.CHUNK + 2), "over 67,108,864 characters"),
        ("no\n" * 100_000, "stopped after 1,000 such lines"),
        ('[{"training_iteration": 1}]\n7\n', "line 1 is not one JSON object"),
        ('{"training_iteration": 1e99}\n{"training_iteration": "x"}\n', "no valid integer"),
    ],
    ids=["nesting", "length", "bad-lines", "array", "iteration"],
)
def test_input_past_a_limit_is_refused_by_name(tmp_path, text, said):
    (tmp_path / "result.json").write_text(text)
    assert said in messages(audit(tmp_path), "log-damaged")


@pytest.mark.usefixtures("symbolic_links")
def test_links_that_loop_or_leave_are_not_followed(finished, tmp_path):
    outside = plain_trial(tmp_path / "outside", 1, 1)
    trial = finished / f"Train_{WINNER}"
    (finished / "away").symlink_to(outside)
    (finished / "loop").symlink_to("loop")
    (finished / "up").symlink_to(".")
    (finished / "best").symlink_to(trial)
    (trial / "error.txt").symlink_to(outside / "result.json")
    (trial / "checkpoint_000000/weights").unlink()
    (trial / "checkpoint_000000/weights").symlink_to(outside / "result.json")
    (trial / "result.json").rename(finished / "moved.log")
    (trial / "result.json").symlink_to("../moved.log")
    report = audit(finished)
    assert {finding["code"] for finding in report["findings"]} == {"link-not-followed"}
    expected = {"away", "loop", f"{trial.name}/error.txt", f"{trial.name}/checkpoint_000000"}
    assert {finding["path"] for finding in report["findings"]} == expected
    assert [trial["last_iteration"] for trial in report["trials"]] == [9, 3, 3] + [1] * 6


def test_a_folder_of_experiments_and_a_single_trial(finished, tmp_path):
    sample("assertion", tmp_path / "older/bohb")
    shutil.copytree(finished / f"Train_{WINNER}", finished / ".ipynb_checkpoints")
    (tmp_path / "params.json").write_text("{}")
    report = audit(tmp_path)
    assert [each["path"] for each in report["experiments"]] == ["finished", "older/bohb"]
    assert len(report["trials"]) == 18
    assert all((tmp_path / finding["path"]).exists() for finding in report["findings"])
    assert essentials(audit(finished / f"Train_{WINNER}", *BY_LOSS)) == (
        [(WINNER, "UNKNOWN", 9)],
        set(),
        WINNER,
    )


@pytest.mark.parametrize("command", ["audit", "repair", "gc"])
@pytest.mark.parametrize(
    ("path", "said"),
    [
        ("absent", "cannot be read as a folder"),
        ("tuner.pkl", "cannot be read as a folder"),
        ("tune_resume/pool", "holds no Ray Tune experiment"),
        (f"Train_{WINNER}/checkpoint_000000", "is a checkpoint"),
    ],
)
def test_what_is_no_experiment_exits_2(finished, command, path, said):
    outcome = run(command, finished / path)
    assert (outcome.code, outcome.out, said in outcome.err) == (2, "", True)


@pytest.mark.skipif(os.name == "nt", reason="Windows refuses such a name")
def test_a_folders_text_cannot_steer_the_terminal(tmp_path):
    trial = plain_trial(tmp_path / "[red]x\x1b]0;title\x07 :smile:", 1, 1)
    (trial / "error.txt").write_text("ValueError: [/bold] \x1b[2J\x9b")
    printed = run("audit", tmp_path).out
    assert "[red]x\\x1b]0;title\\x07 :smile:" in printed and "[/bold] \\x1b[2J\\x9b" in printed
    assert all(line.isprintable() for line in printed.split("\n"))


def test_the_commands_write_nothing_and_load_no_pickle_ray_or_torch(finished, tmp_path):
    canary = tmp_path / "unpickled"
    makes_canary = b"\x80\x02cos\nmkdir\n(V%b\ntR." % canary.as_posix().encode()
    (finished / "basic-variant-state-2026.json").write_bytes(makes_canary)
    plain_trial(finished / "é", 1, 1)
    cut(finished / "tuner.pkl")
    before = contents(finished)
    script = (
        "import sys; from tune_resume.cli import main\n"
        "codes = [main([command, sys.argv[1]]) for command in ('audit', 'repair', 'gc')]\n"
        "assert codes == [1, 0, 0] and not {'ray', 'torch'} & set(sys.modules), codes"
    )
    ascii_only = {**os.environ, "PYTHONIOENCODING": "ascii"}
    done = subprocess.run(
        [sys.executable, "-c", script, finished], env=ascii_only, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert contents(finished) == before and not canary.exists()


def test_the_module_runs_as_a_command():
    printed = subprocess.check_output([sys.executable, "-m", "tune_resume", "--version"], text=True)
    assert printed.split() == ["tune-resume", __version__]


def test_hashing_shows_progress_only_on_a_terminal(finished, monkeypatch):
    assert run("audit", finished).err == ""
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    outcome = run("audit", finished, "--json")
    assert "Checking checkpoints" in outcome.err and outcome.out.startswith('{"format": 1')


@pytest.mark.usefixtures("symbolic_links")
def test_a_folder_of_nothing_but_links_says_so(finished, tmp_path):
    (tmp_path / "links").mkdir()
    (tmp_path / "links/run").symlink_to(finished)
    assert "run was skipped" in run("audit", tmp_path / "links").err
    assert audit(tmp_path / "links/run")["findings"] == []


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
@pytest.mark.parametrize("part", ["", f"Train_{WINNER}"])
def test_a_name_from_another_encoding_is_named_and_the_rest_audited(finished, tmp_path, part):
    renamed = (finished / part).rename((finished / part).with_name(os.fsdecode(b"r\xe9sultats")))
    report = audit(tmp_path)
    assert {code for code, _ in found(report)} == {"file-unreadable"} and len(report["trials"]) == 9
    assert "is not UTF-8" in messages(report, "file-unreadable")
    outcome = run("inspect", next(renamed.rglob("checkpoint_*")))
    assert (outcome.code, "is not UTF-8" in outcome.err) == (2, True)


def test_a_bad_address_for_the_page_exits_2(finished):
    outcome = run("audit", finished, "--html", "nowhere://page.html")
    assert (outcome.code, "nowhere://page.html" in outcome.err) == (2, True)


def test_a_finding_says_where_it_is_when_the_id_does_not(finished, tmp_path):
    for name in ("a", "b"):
        script = save(StoragePath.at(tmp_path / "scripts" / name), "default", 1)
    (script / "weights").remove()
    cut(finished / f"Train_{WINNER}/checkpoint_000000/weights")
    assert "\n  b/checkpoint_000000: " in run("audit", tmp_path / "scripts").out
    assert f"\n  {WINNER}: " in run("audit", finished).out
    assert f"\n  finished/Train_{WINNER}/checkpoint_000000: " in run("audit", tmp_path).out
