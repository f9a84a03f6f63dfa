"""The names of the package's own files. Ray copies top-level files, so most of ours are in subfolders."""

PACKAGE_DIR = "tune_resume"

# In an experiment's folder
JOURNAL = f"{PACKAGE_DIR}/journal"
LEASE = f"{PACKAGE_DIR}/driver.json"
DRIVER_FILES = f"{PACKAGE_DIR}/driver_files"
SEARCHER_STATE = f"{PACKAGE_DIR}/searcher.memory"
SCHEDULER_STATE = f"{PACKAGE_DIR}/scheduler.memory"
CHECK = f"{PACKAGE_DIR}/check"  # only while the resume check runs
POOL = f"{PACKAGE_DIR}/pool"

# In a trial's folder
IDENTITY = "tune_resume_trial.json"
DAMAGED_PREFIX = "damaged_"
DAMAGE_NOTE = DAMAGED_PREFIX + "{checkpoint}.txt"  # beside a damaged checkpoint that was not renamed

# In a checkpoint, whose top level belongs to the user's own `save_checkpoint`
MANIFEST = f"{PACKAGE_DIR}/manifest.json"
SAVE_BEGUN = f"{PACKAGE_DIR}/begun"  # on an object store, goes before the user's files
RAY_METADATA = ".metadata.json"
