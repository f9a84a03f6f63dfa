"""Does a default search notice lost state? 20 programs that lose some, and 20 that do not.

Each program's label is tested first. Then it runs as a search of one trial under `SafeBOHB`.
"""

import argparse
import sys

from benchmarks import rows
from benchmarks.resume_check.catalog import KEEP_STATE, LOSE_STATE, PROGRAMS
from benchmarks.resume_check.labels import resume_gap
from benchmarks.resume_check.searches import search_verdicts

MUST_CATCH = 19


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="programs or their modules; by default, all")
    parser.add_argument("--labels-only", action="store_true", help="run no searches")
    arguments = parser.parse_args()
    known = {name for program in PROGRAMS for name in (program.name, program.module)}
    if unknown := set(arguments.names) - known:
        parser.error(f"no program or module is named {', '.join(sorted(unknown))}; see catalog.py")
    return arguments


def record_totals(verdicts):
    losing, keeping = ([verdicts[p] for p in group if p in verdicts] for group in (LOSE_STATE, KEEP_STATE))
    caught, needed = losing.count("differs"), max(len(losing) - (len(LOSE_STATE) - MUST_CATCH), 0)
    what = f"**Caught, of {len(losing)} that lose state**"
    rows.record(what, str(caught), f"{needed} or more", caught >= needed)
    alarms = keeping.count("differs")
    rows.record(f"**False alarms, of {len(keeping)} that lose none**", str(alarms), "0", not alarms)
    rows.record("**Unverified, of those**", str(keeping.count("unverified")))


def main():
    arguments = parse_arguments()
    chosen = [p for p in PROGRAMS if not arguments.names or {p.name, p.module} & set(arguments.names)]
    gaps, verdicts = {}, {}
    for program in chosen:
        gaps[program] = resume_gap(program)
        print(f"  {program.name}: a resume's loss is off by {gaps[program]:.1g}", flush=True)
    if not arguments.labels_only:
        for program, verdict in zip(chosen, search_verdicts(chosen), strict=True):
            verdicts[program] = verdict
            resume = f"Off by {gaps[program]:.0e}" if gaps[program] else "Exact"
            rows.record(f"`{program.name}`: {program.description}", f"{resume}; {verdict}")
        record_totals(verdicts)
    if mislabelled := [p.name for p in chosen if bool(gaps[p]) != (p in LOSE_STATE)]:
        sys.exit(f"These do not resume as their labels say: {', '.join(mislabelled)}")


if __name__ == "__main__":
    main()
