"""Module paths that stored pickles name. They only re-export; import from `tune_resume` instead."""
