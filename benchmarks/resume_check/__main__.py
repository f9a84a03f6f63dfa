"""Does a default search notice lost state? 20 programs that lose some, and 20 that do not.

Each program's label is tested first. Then it runs as a search of one trial under `SafeBOHB`.
"""

import argparse
import json
import sys
from pathlib import Path

import ray

from benchmarks.resume_check.catalog import KEEP_STATE, LOSE_STATE, PROGRAMS
from benchmarks.resume_check.labels import resume_gap
from benchmarks.resume_check.searches import search_verdict

MUST_CATCH = 19


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="programs or their modules; by default, all")
    parser.add_argument(
        "--rows", type=Path, help="a JSON file to add to; what it holds is not measured again"
    )
    parser.add_argument("--labels-only", action="store_true", help="run no searches")
    arguments = parser.parse_args()
    known = {name for program in PROGRAMS for name in (program.name, program.module)}
    if unknown := set(arguments.names) - known:
        parser.error(f"no program or module is named {', '.join(sorted(unknown))}; see catalog.py")
    return arguments


def table_row(program, row):
    gap = f"{row['gap']:.0e}" if row["gap"] else "Exact"
    return f"| `{program.name}` | {program.description} | {gap} | {row['outcome']} |"


def summarize(rows):
    """Prints the table, and returns whether the targets hold for the programs in it."""
    rows = {name: row for name, row in rows.items() if "outcome" in row}
    losing, keeping = ([p for p in group if p.name in rows] for group in (LOSE_STATE, KEEP_STATE))
    print("\n| Program | What it does | A resume's loss is off by | Verdict |\n| --- | --- | --- | --- |")
    for program in losing + keeping:
        print(table_row(program, rows[program.name]))
    caught = [p for p in losing if rows[p.name]["gap"] and rows[p.name]["outcome"] == "differs"]
    exact = [p for p in losing if not rows[p.name]["gap"]]
    alarms = [p for p in keeping if rows[p.name]["outcome"] == "differs"]
    unverified = [p for p in keeping if rows[p.name]["outcome"] == "unverified"]
    mislabelled = [p.name for p in keeping if rows[p.name]["gap"]]
    print(f"\nOf {len(losing)} that lose state, {len(caught)} are caught and {len(exact)} resume exactly.")
    print(
        f"Of {len(keeping)} that do not, {len(alarms)} raise an alarm and {len(unverified)} are unverified."
    )
    if mislabelled:
        print(f"These should resume exactly, and do not: {', '.join(mislabelled)}")
    missed = len(losing) - len(caught) - len(exact)
    return missed <= len(LOSE_STATE) - MUST_CATCH and not alarms and not mislabelled


def main():
    arguments = parse_arguments()
    chosen = [p for p in PROGRAMS if not arguments.names or {p.name, p.module} & set(arguments.names)]
    rows = json.loads(arguments.rows.read_text()) if arguments.rows and arguments.rows.exists() else {}

    def lacking(field):
        return [program for program in chosen if field not in rows.get(program.name, {})]

    def record(program, **found):
        rows.setdefault(program.name, {}).update(found)
        if arguments.rows:
            arguments.rows.write_text(json.dumps(rows, indent=1))

    for program in lacking("gap"):
        record(program, gap=resume_gap(program))
        print(f"{program.name}: a resume's loss is off by {rows[program.name]['gap']:.1g}", flush=True)
    if arguments.labels_only:
        return 0
    if to_search := lacking("outcome"):
        ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False)
    for program in to_search:
        record(program, **search_verdict(program))
        print(table_row(program, rows[program.name]), flush=True)
    return 0 if summarize(rows) else "The targets are missed."


if __name__ == "__main__":
    sys.exit(main())
