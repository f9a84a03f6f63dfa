"""For a program to tell its test what the package said."""

import logging

from tune_resume import TuneResumeError


def outcome(function, *arguments):
    """What it returned or the package's error, and the warnings."""
    warnings = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("tune_resume").addHandler(handler)
    try:
        return {"value": function(*arguments), "warnings": warnings}
    except TuneResumeError as error:
        return {"error": f"{type(error).__name__}: {error}"}
    finally:
        logging.getLogger("tune_resume").removeHandler(handler)
