"""`tune_resume.batches`: an endless iterator over a data loader that resumes in the middle of an epoch."""
