"""Print what a checkpoint holds, or how two differ."""

import json
import re
from datetime import datetime, timezone

from rich.filesize import decimal

from tune_resume.audit.read.inspection import Inspection
from tune_resume.audit.render.terminal import count_of, print_line, print_table
from tune_resume.checkpoint.manifest import Manifest
from tune_resume.state.format.listing import Item


def print_checkpoint(inspection: Inspection) -> None:
    if inspection.damage:
        condition = "damaged"
    elif inspection.manifest:
        condition = "intact"
    else:
        condition = "no manifest, so it cannot be verified"
    print_line(f"{inspection.folder}: {condition}", "bold")
    if inspection.manifest:
        print_table(["field", "value"], _manifest_fields(inspection.manifest).items())
    if inspection.damage:
        advice = "The files changed after the save; use another checkpoint."
        print_line(f"{inspection.damage}. {advice}", "bold red")
        return
    print_line()
    rows = [
        (name, item.description, decimal(item.size) if item.size else "")
        for name, item in _items(inspection).items()
    ]
    print_table(["name", "holds", "size"], rows)


def print_differences(a: Inspection, b: Inspection) -> None:
    print_line(f"A: {a.folder}", "bold")
    print_line(f"B: {b.folder}", "bold")
    fields_a, fields_b = _manifest_fields(a.manifest), _manifest_fields(b.manifest)
    field_rows = [
        (name, fields_a.get(name), fields_b.get(name))
        for name in fields_a | fields_b
        if fields_a.get(name) != fields_b.get(name)
    ]
    items_a, items_b = _items(a), _items(b)
    names = list(items_a | items_b)
    item_rows = []
    for name in names:
        item_a, item_b = items_a.get(name), items_b.get(name)
        if item_a and item_b and item_a.digest == item_b.digest:
            continue
        shown_a = item_a.description if item_a else "absent"
        shown_b = item_b.description if item_b else "absent"
        item_rows.append((name, shown_a, "other values" if shown_a == shown_b else shown_b))
    if field_rows or item_rows:
        print_table(["name", "A", "B"], [*field_rows, *item_rows])
    if item_rows:
        print_line(f"{len(item_rows):,} of {count_of(len(names), 'item')} differ.")
    else:
        print_line("They hold the same values.")


def _items(inspection: Inspection) -> dict[str, Item]:
    """The attributes in reading order, then the user's own files."""
    items = {name: inspection.attributes[name] for name in sorted(inspection.attributes, key=_reading_order)}
    items.update({f"./{name}": item for name, item in inspection.user_files.items()})
    return items


def _reading_order(name: str) -> tuple[bool, str]:
    """The user's attributes before the package's, such as `<generators>`; and layer 2 before layer 10."""
    with_padded_numbers = re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)
    return name.startswith("<"), with_padded_numbers


def _manifest_fields(manifest: Manifest | None) -> dict[str, str]:
    if manifest is None:
        return {}
    fields = {
        "trial": manifest.trial_id,
        "experiment_id": manifest.experiment_id,
        "iteration": manifest.training_iteration,
        "class": manifest.class_name,
        "saved": _format_time(manifest.created),
        "reason": manifest.reason,
        "ranks": len(manifest.rank_seeds) or None,
        "seed": ", ".join(map(str, manifest.rank_seeds or [manifest.seed])),
        "git commit": manifest.git_commit,
        "taken from": manifest.origin.get("path") if manifest.origin else None,
        "pickled": ", ".join(map(str, manifest.pickled)) or None,
    }
    for name, value in manifest.config.items():
        fields[f"config.{name}"] = json.dumps(value, ensure_ascii=False)
    for name, version in manifest.versions.items():
        fields[f"version.{name}"] = version
    return {name: str(value) for name, value in fields.items() if value is not None}


def _format_time(timestamp: float) -> str:
    try:
        return f"{datetime.fromtimestamp(timestamp, timezone.utc):%Y-%m-%d %H:%M:%S} UTC"
    except (ValueError, OverflowError):
        return str(timestamp)
