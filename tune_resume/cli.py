"""The `tune-resume` command: arguments in, an exit code out."""

import argparse
import io
import sys
from collections.abc import Sequence

from pyarrow import ArrowException

from tune_resume import __version__
from tune_resume.audit import commands
from tune_resume.audit.files import NO_ACCESS, explain
from tune_resume.audit.terminal import say
from tune_resume.errors import TuneResumeError

_FOLDER = "an experiment, one trial, or a folder of experiments; a path or an address such as s3://..."


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, 0 or more, and found {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tune-resume", description="Check and mend Ray Tune folders.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=purpose, description=purpose)
        subparser.set_defaults(run=getattr(commands, name))
        return subparser

    audit = command("audit", "say what went wrong, which results to distrust and what to do; only reads")
    repair = command("repair", "set damaged checkpoints aside, and bring back the driver's files")
    gc = command("gc", "free the checkpoints that nothing needs")
    inspect = command("inspect", "show what a checkpoint holds, or how two differ")
    inspect.add_argument("checkpoint", help="a checkpoint_* folder")
    inspect.add_argument("other", nargs="?", help="a second one, to compare it with")
    for each in (audit, repair, gc):
        each.add_argument("folder", help=_FOLDER)
    for each in (audit, gc):
        each.add_argument("--metric", help="the result to rank trials by (default: the search's own)")
        each.add_argument("--mode", choices=["min", "max"], help="which end of the metric is best")
    audit.add_argument("--quick", action="store_true", help="compare checkpoints' sizes, not their hashes")
    audit.add_argument("--json", action="store_true", dest="as_json", help="print one JSON object")
    audit.add_argument("--html", metavar="FILE", help="also write the report as a self-contained page")
    gc.add_argument(
        "--keep-best", type=_count, default=1, metavar="N", help="trials to leave whole (default: 1)"
    )
    for each in (repair, gc):
        each.add_argument("--apply", action="store_true", help="carry out the plan, and not just print it")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names that the terminal's encoding lacks
    try:
        return int(options.pop("run")(**options))
    except (TuneResumeError, ArrowException, *NO_ACCESS) as error:
        say(f"tune-resume: {error if isinstance(error, OSError) else explain(error)}", to_stderr=True)
        return 2
