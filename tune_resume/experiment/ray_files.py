"""The names of the files that Ray Tune writes."""

# In an experiment's folder
TUNER = "tuner.pkl"
SNAPSHOT_PREFIX = "experiment_state"
STORAGE_MARKER = ".validate_storage_marker"  # empty; a worker that does not find it refuses to start

# In a trial's folder
RESULTS = "result.json"
PROGRESS = "progress.csv"
ERRORS = "error.txt"
PARAMS = "params.json"
