"""Every benchmark in turn, each in a process of its own. Nothing else should be running."""

import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    failed = []
    scripts = sorted(Path(__file__).parent.glob("*.py"))
    names = [script.stem for script in scripts if '__name__ == "__main__"' in script.read_text()]
    names.remove("run_all")
    for name in [*names, "resume_check"]:
        print(f"\n== {name}", flush=True)
        if subprocess.call([sys.executable, "-m", f"benchmarks.{name}"]):
            failed.append(name)
    sys.exit(f"Did not finish: {', '.join(failed)}" if failed else 0)
