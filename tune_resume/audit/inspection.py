"""What a checkpoint holds, or how two differ."""

import json
import re
from dataclasses import dataclass, field
from datetime import datetime, timezone
from posixpath import basename

from rich.filesize import decimal

from tune_resume.audit.discover import open_folder
from tune_resume.audit.driver import kind_of
from tune_resume.audit.files import Listing, Refused, tree
from tune_resume.audit.saves import is_ours, is_save
from tune_resume.audit.terminal import counted, say, table
from tune_resume.audit.trial import is_trial
from tune_resume.checkpoint.history import read_identity
from tune_resume.checkpoint.manifest import Manifest, read_manifest
from tune_resume.checkpoint.verify import find_damage, hash_file
from tune_resume.errors import CheckpointDamaged
from tune_resume.state.format.listing import Item, list_contents
from tune_resume.storage.layout import MANIFEST, PACKAGE_DIR
from tune_resume.storage.path import StoragePath


@dataclass
class Inspection:
    place: StoragePath
    about: dict[str, str] = field(default_factory=dict)  # from the manifest
    items: dict[str, Item] = field(default_factory=dict)  # attributes, then the user's own files
    damage: str | None = None


def read_checkpoint(address: str) -> Inspection:
    place, _ = open_folder(address)
    held, found = tree(place, place), Inspection(place)
    # A user's own save may well write a params.json, so the name and the manifest come first.
    if not (is_save(place.name) or MANIFEST in held.files):
        below = Listing({basename(name): 0 for name in held.files}, list(map(basename, held.folders)))
        if not held.files or is_trial(below) or any(map(kind_of, below.files)):
            raise Refused(f"{address} is not a checkpoint. Give a checkpoint_* folder from a trial's folder.")
    if held.links:
        raise Refused(
            f"{place / held.links[0]} is a link that loops or leads outside. Replace it with a copy."
        )
    if not is_ours(place, held, read_identity(place.parent)):
        for name, size in sorted(held.files.items()):
            found.items[f"./{name}"] = Item("file", size, hash_file(place / name))
        return found
    try:
        manifest = read_manifest(place)
        found.about = _about(manifest)
        if any(name.startswith(f"{PACKAGE_DIR}/") for name in manifest.files):  # it has automatic state
            found.items = dict(sorted(list_contents(place).items(), key=_reading_order))
        elif damage := find_damage(place, manifest):
            raise CheckpointDamaged(f"{place.name}/{damage[0].name} {damage[0].found}")
    except CheckpointDamaged as error:
        found.damage = str(error)
        return found
    for name, entry in manifest.files.items():
        if not name.startswith(f"{PACKAGE_DIR}/"):
            found.items[f"./{name}"] = Item("file", entry.size, entry.hash)
    return found


def _reading_order(entry: tuple[str, Item]) -> tuple[bool, str]:
    """The user's attributes before the `<generators>`, and layer 2 before layer 10."""
    return entry[0].startswith("<"), re.sub(r"\d+", lambda digits: digits[0].zfill(12), entry[0])


def _about(manifest: Manifest) -> dict[str, str]:
    about = {
        "trial": manifest.trial_id,
        "experiment_id": manifest.experiment_id,
        "iteration": manifest.training_iteration,
        "class": manifest.class_name,
        "saved": f"{datetime.fromtimestamp(manifest.created, timezone.utc):%Y-%m-%d %H:%M:%S} UTC",
        "reason": manifest.reason,
        "seed": manifest.seed,
        "git commit": manifest.git_commit,
        "taken from": manifest.origin and manifest.origin.get("path"),
        "pickled": ", ".join(manifest.pickled) or None,
        **{
            f"config.{name}": json.dumps(value, ensure_ascii=False) for name, value in manifest.config.items()
        },
        **{f"version.{name}": version for name, version in manifest.versions.items()},
    }
    return {name: str(value) for name, value in about.items() if value is not None}


def print_checkpoint(found: Inspection) -> None:
    state = (
        "damaged" if found.damage else "intact" if found.about else "no manifest, so it cannot be verified"
    )
    say(f"{found.place}: {state}", "bold")
    if found.about:
        table(["field", "value"], found.about.items())
    if found.damage:
        say(f"{found.damage}. The files changed after the save; use another checkpoint.", "bold red")
        return
    say()
    rows = (
        (name, item.description, decimal(item.size) if item.size else "")
        for name, item in found.items.items()
    )
    table(["name", "holds", "size"], rows)


def print_differences(first: Inspection, second: Inspection) -> None:
    say(f"A: {first.place}", "bold")
    say(f"B: {second.place}", "bold")
    fields = [
        (name, first.about.get(name), second.about.get(name)) for name in {**first.about, **second.about}
    ]
    rows, same = [row for row in fields if row[1] != row[2]], 0
    for name in {**first.items, **second.items}:
        a, b = first.items.get(name), second.items.get(name)
        if a and b and a.digest == b.digest:
            same += 1
        elif a and b and a.description == b.description:
            rows.append((name, a.description, "other values"))
        else:
            rows.append((name, a.description if a else "absent", b.description if b else "absent"))
    if rows:
        table(["name", "A", "B"], rows)
    total = len({**first.items, **second.items})
    say(
        f"{total - same:,} of {counted(total, 'item')} differ."
        if total > same
        else "They hold the same values."
    )
