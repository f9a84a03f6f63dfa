"""Refuses a torch that is too old. The metadata cannot, since torch is optional."""

from functools import cache

from tune_resume.errors import UnsupportedVersion

OLDEST = (2, 3)


@cache
def refuse_old_torch(version: str) -> None:
    if tuple(map(int, version.split(".")[:2])) < OLDEST:
        raise UnsupportedVersion(
            f"This process has imported torch {version}, and tune_resume needs torch "
            f"{OLDEST[0]}.{OLDEST[1]} or later. Upgrade torch."
        )
