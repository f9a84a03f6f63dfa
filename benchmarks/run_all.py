"""Every benchmark in turn, each in a process of its own. Nothing else should be running."""

import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    failed = []
    for script in sorted(Path(__file__).parent.glob("*.py")):
        if script.stem != "run_all" and '__name__ == "__main__"' in script.read_text():
            print(f"\n== {script.stem}", flush=True)
            if subprocess.call([sys.executable, "-m", f"benchmarks.{script.stem}"]):
                failed.append(script.stem)
    sys.exit(f"Did not finish: {', '.join(failed)}" if failed else 0)
