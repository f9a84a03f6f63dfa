"""Keeps the Ray of the tests, demo and benchmarks on loopback: python examples/local_ray.py COMMAND..."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def loopback_only():
    """Ray asks the cloud metadata addresses where it runs unless the home folder names a provider."""
    before = dict(os.environ)
    with tempfile.TemporaryDirectory(prefix="ray-home-", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ.setdefault("PYENV_ROOT", str(Path.home() / ".pyenv"))
        os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        os.environ.update(
            HOME=home,
            RAY_ADDRESS="local",  # never a cluster that happens to be running
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too, this makes 127.0.0.1 the node's address
            RAY_USAGE_STATS_ENABLED="0",
            RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
            AWS_EC2_METADATA_DISABLED="true",
        )
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(before)


if __name__ == "__main__":
    with loopback_only():
        sys.exit(subprocess.call(sys.argv[1:]))
