"""`make bench` keeps what it has measured, whatever happens to a benchmark."""

import sys

import psutil
import pytest

from benchmarks import run_all

RECORDS = "from benchmarks import rows; rows.at_most('Save', 1.5, 1.2); rows.at_least('Load', 2, 1)\n"
HANGS_WITH_A_CHILD = """
import pathlib, subprocess, sys, time
child = subprocess.Popen(["sleep", "60"], start_new_session=True)
pathlib.Path(sys.argv[1]).write_text(str(child.pid))
time.sleep(60)
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(run_all, "machine", lambda: "a machine")
    page = tmp_path / "page.md"
    page.write_text("\n".join(f"old {name}\n".join(run_all.markers(name)) for name in ("first", "second")))

    def run(code, limit_s=30):
        command = [sys.executable, "-c", code, str(tmp_path / "child")]
        return run_all.run("first", command, limit_s, tmp_path / "first.jsonl", page), page.read_text()

    return run


def test_a_missed_target_is_shown_and_other_tables_stay(run):
    run(RECORDS)
    problem, page = run(RECORDS)
    assert not problem and "old first" not in page and "old second" in page
    assert page.count("| Save | 1.50x | 1.2x or less | **Missed** |") == 1
    assert "| Load | 2.00x | 1x or more | Met |" in page


def test_a_wrong_result_is_a_failure(run):
    problem, page = run("assert False")
    assert problem == "failed" and "old first" in page
    problem, page = run(RECORDS + "assert False")
    assert problem == "failed" and "| Save |" in page and "the benchmark failed" in page


def test_one_that_runs_out_of_time_keeps_its_rows_and_leaves_no_process(run, tmp_path):
    problem, page = run(RECORDS + HANGS_WITH_A_CHILD, limit_s=3)
    assert problem == "ran out of time" and "| Save |" in page and "ran out of time" in page
    child = int((tmp_path / "child").read_text())
    processes = [process for process in psutil.process_iter() if process.pid == child]
    _, alive = psutil.wait_procs(processes, timeout=1)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_every_benchmark_has_a_limit_and_a_place_in_the_page():
    folder, page = run_all.ROOT / "benchmarks", (run_all.ROOT / "docs" / "benchmarks.md").read_text()
    scripts = {path.stem for path in folder.glob("*.py") if '__name__ == "__main__"' in path.read_text()}
    packages = {path.parent.name for path in folder.glob("*/__main__.py")}
    assert (scripts | packages) - {"run_all"} == set(run_all.LIMITS)
    assert all(page.count(marker) == 1 for name in run_all.LIMITS for marker in run_all.markers(name))
