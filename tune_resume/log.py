"""The package's logger. It reports lost progress, so its messages show even if logging is not set up."""

import logging
import sys


class _FallbackHandler(logging.Handler):
    """Prints only while the user has set up no logging of their own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:
            print(f"tune_resume {record.levelname}: {record.getMessage()}", file=sys.stderr, flush=True)


logger = logging.getLogger("tune_resume")
logger.addHandler(_FallbackHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
