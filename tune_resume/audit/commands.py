"""The commands: each does its work, prints, and returns the exit code."""

import json

from rich.filesize import decimal

from tune_resume.audit.experiment import Options
from tune_resume.audit.files import Refused
from tune_resume.audit.gc import plan_gc
from tune_resume.audit.inspection import print_checkpoint, print_differences, read_checkpoint
from tune_resume.audit.page import render
from tune_resume.audit.repair import plan_repair
from tune_resume.audit.report import Report
from tune_resume.audit.report import audit as run_audit
from tune_resume.audit.summary import print_report
from tune_resume.audit.terminal import counted, progress, say
from tune_resume.storage.path import StoragePath


def audit(
    folder: str, metric: str | None, mode: str | None, quick: bool, as_json: bool, html: str | None
) -> int:
    report = run_audit(folder, Options(metric, mode, quick, progress))
    if html:
        _write_page(report, html)
    if as_json:
        print(json.dumps(report.to_json(), allow_nan=False))
    else:
        print_report(report)
    return report.exit_code


def _write_page(report: Report, address: str) -> None:
    page = StoragePath.at(address)
    if page.exists() and not page.name.lower().endswith((".html", ".htm")):
        raise Refused(f"--html {address} exists and is not a page. Give a name that ends in .html.")
    page.write(render(report))
    say(f"Wrote {page}", to_stderr=True)


def repair(folder: str, apply: bool) -> int:
    plan = plan_repair(run_audit(folder, Options(progress=progress)))
    for step in plan.apply() if apply else plan.steps:
        say(f"{'Done:' if apply else 'Would'} {step.description}")
    for remark in plan.remarks:
        say(f"Cannot mend: {remark}", "bold red")
    if not plan.steps:
        say("Nothing to repair." if not plan.remarks else "Nothing was changed.")
    elif not apply:
        say("Nothing was changed. Add --apply to carry this out.")
    return int(bool(plan.remarks))


def gc(folder: str, metric: str | None, mode: str | None, keep_best: int, apply: bool) -> int:
    plan = plan_gc(run_audit(folder, Options(metric, mode, progress=progress)), keep_best)
    for step in plan.apply() if apply else plan.steps:
        say(f"{'Freed' if apply else 'Would free'} {step.description}")
    for remark in plan.remarks:
        say(remark)
    total = f"{decimal(sum(step.size for step in plan.steps))} in {counted(len(plan.steps), 'item')}"
    if not plan.steps:
        say("Nothing to free.")
    else:
        say(f"Freed {total}." if apply else f"Nothing was changed. Add --apply to free {total}.")
    return 0


def inspect(checkpoint: str, other: str | None) -> int:
    found = [read_checkpoint(address) for address in (checkpoint, other) if address is not None]
    damaged = [each for each in found if each.damage]
    if damaged or other is None:
        for each in damaged or found:
            print_checkpoint(each)
    else:
        print_differences(*found)
    return int(bool(damaged))
