"""The names of the package's own files. Ray copies top-level files around, so these sit in subfolders."""

OWN = "tune_resume"

# In an experiment's folder
JOURNAL = f"{OWN}/journal"
LEASE = f"{OWN}/driver.json"
DRIVER_FILES = f"{OWN}/driver_files"
SEARCHER_MEMORY = f"{OWN}/searcher.memory"
SCHEDULER_MEMORY = f"{OWN}/scheduler.memory"
POOL = f"{OWN}/pool"

# In a trial's folder
IDENTITY = "tune_resume_trial.json"
SET_ASIDE_PREFIX = "damaged_"

# In a checkpoint, whose top level belongs to the user's own `save_checkpoint`
MANIFEST = f"{OWN}/manifest.json"
RAY_METADATA = ".metadata.json"
