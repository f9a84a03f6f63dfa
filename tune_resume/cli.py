"""The commands of `python -m tune_resume`. Each does its work, prints, and returns the exit code.

Each imports what only it needs, so that `status` starts quickly.
"""

import argparse
import io
import json
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from pyarrow import ArrowException
from rich.filesize import decimal

from tune_resume import __version__
from tune_resume.audit.read.files import ACCESS_ERRORS, CommandError, describe_error
from tune_resume.audit.read.status import SearchStatus, read_status
from tune_resume.audit.render.status import print_status, status_as_json
from tune_resume.audit.render.terminal import clear_screen, count_of, print_line, progress_bar
from tune_resume.errors import TuneResumeError
from tune_resume.storage.path import StoragePath

WATCH_INTERVAL_S = 2.0
_COMMAND_ERRORS = (TuneResumeError, ArrowException, *ACCESS_ERRORS)
_FOLDER_HELP = "an experiment, one trial, or a folder of experiments; a path or an address such as s3://..."


def _status(folder: str, as_json: bool, watch: bool) -> int:
    if watch:
        with suppress(KeyboardInterrupt):
            _watch(folder, as_json)
    else:
        _show_status(read_status(folder), as_json)
    return 0


def _show_status(status: SearchStatus, as_json: bool) -> None:
    if as_json:
        print(json.dumps(status_as_json(status), allow_nan=False), flush=True)
    else:
        print_status(status)


def _watch(folder: str, as_json: bool) -> None:
    """Show each change until the search has finished. An interrupted one may yet be resumed."""
    shown: object = None  # the last status or error
    while True:
        started = time.monotonic()
        try:
            status = read_status(folder)
        except _COMMAND_ERRORS as error:
            if shown is None:
                raise
            if shown != str(error):  # such as an outage of the storage, which the search outlives
                _print_error(error)
            shown = str(error)
        else:
            if (current := status_as_json(status)) != shown:
                if not as_json:
                    clear_screen()
                _show_status(status, as_json)
            shown = current
            if status.state == "finished":
                return
        # Slow storage is read for at most a fifth of the time.
        time.sleep(max(WATCH_INTERVAL_S, 4 * (time.monotonic() - started)))


def _audit(
    folder: str, metric: str | None, mode: str | None, quick: bool, as_json: bool, html: str | None
) -> int:
    from tune_resume.audit.checks.report import run_audit
    from tune_resume.audit.read.experiment import Options
    from tune_resume.audit.render.json_report import report_as_json
    from tune_resume.audit.render.page import render_page
    from tune_resume.audit.render.summary import print_report

    report = run_audit(folder, Options(metric, mode, quick, progress_bar))
    if html:
        _write_page(render_page(report), html)
    if as_json:
        print(json.dumps(report_as_json(report), allow_nan=False))
    else:
        print_report(report)
    return 1 if report.has_errors else 0


def _write_page(contents: bytes, address: str) -> None:
    page = StoragePath.at(address)
    if page.exists() and not page.name.lower().endswith((".html", ".htm")):
        raise CommandError(f"--html {address} exists and is not a page. Give a name that ends in .html.")
    page.write(contents)
    print_line(f"Wrote {page}", to_stderr=True)


def _repair(folder: str, apply: bool) -> int:
    from tune_resume.audit.checks.report import run_audit
    from tune_resume.audit.read.experiment import Options
    from tune_resume.maintenance.repair import plan_repair

    plan = plan_repair(run_audit(folder, Options(progress_bar=progress_bar)))
    if apply:
        for step in plan.apply():
            print_line(f"Done: {step.description}")
    else:
        for step in plan.steps:
            print_line(f"Would {step.description}")
    for note in plan.notes:
        print_line(f"Cannot fix: {note}", "bold red")
    if not plan.steps:
        print_line("Nothing was changed." if plan.notes else "Nothing to repair.")
    elif not apply:
        print_line("Nothing was changed. Add --apply to carry this out.")
    return 1 if plan.notes else 0


def _gc(folder: str, metric: str | None, mode: str | None, keep_best: int, apply: bool) -> int:
    from tune_resume.audit.checks.report import run_audit
    from tune_resume.audit.read.experiment import Options
    from tune_resume.maintenance.gc import plan_gc

    plan = plan_gc(run_audit(folder, Options(metric, mode, progress_bar=progress_bar)), keep_best)
    if apply:
        for step in plan.apply():
            print_line(f"Freed {step.description}")
    else:
        for step in plan.steps:
            print_line(f"Would free {step.description}")
    for note in plan.notes:
        print_line(note)
    size = decimal(sum(step.bytes_freed for step in plan.steps))
    total = f"{size} in {count_of(len(plan.steps), 'item')}"
    if not plan.steps:
        print_line("Nothing to free.")
    elif apply:
        print_line(f"Freed {total}.")
    else:
        print_line(f"Nothing was changed. Add --apply to free {total}.")
    return 0


def _inspect(checkpoint: str, other: str | None) -> int:
    from tune_resume.audit.read.inspection import inspect_checkpoint
    from tune_resume.audit.render.inspection import print_checkpoint, print_differences

    inspections = [inspect_checkpoint(address) for address in (checkpoint, other) if address is not None]
    damaged = [inspection for inspection in inspections if inspection.damage]
    if damaged:
        for inspection in damaged:
            print_checkpoint(inspection)
        return 1
    if other is None:
        print_checkpoint(inspections[0])
    else:
        print_differences(*inspections)
    return 0


def _check(script: str, arguments: list[str], steps: int) -> int:
    from tune_resume.testing.check_script import check_script

    if steps < 1:
        raise CommandError(f"--steps is {steps}; it must be 1 or more.")
    verdict = check_script(script, arguments, steps)
    for line in verdict.message.splitlines():
        print_line(line)
    return {"differs": 1, "unverified": 2}.get(verdict.outcome, 0)


def _non_negative_integer(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected an integer, 0 or more, and found {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tune-resume", description="Watch, check and repair Ray Tune folders."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[..., int], purpose: str) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=purpose, description=purpose)
        subparser.set_defaults(run=run)
        return subparser

    status = command("status", _status, "show where a running or finished search stands; only reads")
    status.add_argument("folder", help="one search under a Safe scheduler; a path or an address")
    status.add_argument("--watch", action="store_true", help="show each change until the search has finished")
    audit = command(
        "audit", _audit, "say what went wrong, which results to distrust and what to do; only reads"
    )
    repair = command("repair", _repair, "rename damaged checkpoints, and restore the driver's files")
    gc = command("gc", _gc, "free the checkpoints that nothing needs")
    inspect = command("inspect", _inspect, "show what a checkpoint holds, or how two differ")
    inspect.add_argument("checkpoint", help="a checkpoint_* folder")
    inspect.add_argument("other", nargs="?", help="a second one, to compare it with")
    check = command("check", _check, "test that a script which uses Loop resumes exactly")
    check.add_argument(
        "--steps", type=int, default=1, metavar="N", help="steps before the save, and after it (default: 1)"
    )
    check.add_argument("script", help="a Python file; it runs in a scratch folder")
    check.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")
    for subparser in (audit, repair, gc):
        subparser.add_argument("folder", help=_FOLDER_HELP)
    for subparser in (audit, gc):
        subparser.add_argument("--metric", help="the result to rank trials by (default: the search's own)")
        subparser.add_argument(
            "--mode", choices=["min", "max"], help="whether the lowest or the highest value is best"
        )
    audit.add_argument("--quick", action="store_true", help="compare checkpoints' sizes, not their hashes")
    for subparser in (audit, status):
        subparser.add_argument("--json", action="store_true", dest="as_json", help="print one JSON object")
    audit.add_argument("--html", metavar="FILE", help="also write the report as a self-contained page")
    gc.add_argument(
        "--keep-best",
        type=_non_negative_integer,
        default=1,
        metavar="N",
        help="how many of the best trials keep all their checkpoints (default: 1)",
    )
    for subparser in (repair, gc):
        subparser.add_argument(
            "--apply", action="store_true", help="carry out the plan instead of printing it"
        )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, by default from `sys.argv`, and return its exit code. See docs/audit.md."""
    options = vars(_parser().parse_args(arguments))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for characters that the terminal cannot encode
    run_command = options.pop("run")
    try:
        return int(run_command(**options))
    except _COMMAND_ERRORS as error:
        _print_error(error)
        return 2


def _print_error(error: Exception) -> None:
    # An OSError is printed in full, because that includes the name of the file.
    message = str(error) if isinstance(error, OSError) else describe_error(error)
    print_line(f"tune-resume: {message}", to_stderr=True)
