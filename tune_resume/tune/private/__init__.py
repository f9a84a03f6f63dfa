"""Every use of a private name of Ray's. `names.py` lists them all, and checks the installed Ray for them."""

from tune_resume.tune.private import names

# First, so that a missing name gives a clear error and not an ImportError from the modules here.
names.check(names.WORKER_NAMES)
