"""The package's logger. Its messages are part of the promise, so they show without any set-up."""

import logging
import sys


class _UnlessConfigured(logging.Handler):
    """Prints only while the user has set up no logging of their own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:
            print(f"tune_resume {record.levelname}: {record.getMessage()}", file=sys.stderr, flush=True)


logger = logging.getLogger("tune_resume")
logger.addHandler(_UnlessConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
