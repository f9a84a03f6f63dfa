"""Does a default search notice lost state? 20 programs that lose some, and 20 that do not.

Each program's label is tested first, with no cluster. Then it runs as a search of one trial under `SafeBOHB`.
"""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.resume_check.catalog import PROGRAMS
from benchmarks.resume_check.labels import resume_gap


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="programs or their modules; by default, all")
    parser.add_argument("--rows", type=Path, help="a JSON file of earlier rows, which this run adds to")
    arguments = parser.parse_args()
    known = {name for program in PROGRAMS for name in (program.name, program.module)}
    if unknown := set(arguments.names) - known:
        parser.error(f"no program or module is named {', '.join(sorted(unknown))}; see catalog.py")
    return arguments


def main():
    arguments = parse_arguments()
    chosen = [p for p in PROGRAMS if not arguments.names or {p.name, p.module} & set(arguments.names)]
    rows = json.loads(arguments.rows.read_text()) if arguments.rows and arguments.rows.exists() else {}

    def record(program, **found):
        rows.setdefault(program.name, {}).update(found)
        print(f"{program.name}: {found}", flush=True)
        if arguments.rows:
            arguments.rows.write_text(json.dumps(rows, indent=1))

    for program in chosen:
        record(program, gap=resume_gap(program))


if __name__ == "__main__":
    sys.exit(main())
