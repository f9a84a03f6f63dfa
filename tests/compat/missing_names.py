from tune_resume.tune.private import names


def hide(entries):
    """A stand-in for `names.names_of`, by which Ray seems to lack these entries of the table."""
    names_of = names.names_of
    return lambda owner: names_of(owner) - {entry.name for entry in entries if entry.owner == owner}
