"""Read what one checkpoint holds, for `inspect`."""

from dataclasses import dataclass, field
from posixpath import basename

from tune_resume.audit.read.checkpoints import is_checkpoint_dir, needs_manifest, read_valid_manifest
from tune_resume.audit.read.discover import open_folder
from tune_resume.audit.read.driver_files import has_driver_files
from tune_resume.audit.read.files import CommandError, Listing, list_tree
from tune_resume.audit.read.trial import is_trial_dir, read_valid_identity
from tune_resume.checkpoint.manifest import Manifest
from tune_resume.checkpoint.verify import find_damage, hash_file
from tune_resume.errors import CheckpointDamaged
from tune_resume.state.format.listing import Item, list_contents
from tune_resume.storage.layout import MANIFEST, PACKAGE_DIR
from tune_resume.storage.path import StoragePath


@dataclass
class Inspection:
    folder: StoragePath
    manifest: Manifest | None = None
    attributes: dict[str, Item] = field(default_factory=dict)  # the state that was saved automatically
    user_files: dict[str, Item] = field(default_factory=dict)
    damage: str | None = None


def inspect_checkpoint(address: str) -> Inspection:
    """Raises `CommandError` if there is no checkpoint at the address."""
    folder, _ = open_folder(address)
    contents = list_tree(folder, folder)
    if not _is_checkpoint(folder, contents):
        raise CommandError(
            f"{address} is not a checkpoint. Give a checkpoint_* folder from a trial's folder."
        )
    if contents.bad_links:
        raise CommandError(
            f"{folder / contents.bad_links[0]} is a link that loops or leads outside. Replace it with a copy."
        )
    inspection = Inspection(folder)
    if needs_manifest(folder, contents, read_valid_identity(folder.parent)):
        try:
            _read_with_manifest(inspection)
        except CheckpointDamaged as error:
            inspection.damage = str(error)
    else:
        for name, size in sorted(contents.files.items()):
            inspection.user_files[name] = Item("file", size, hash_file(folder / name))
    return inspection


def _is_checkpoint(folder: StoragePath, contents: Listing) -> bool:
    # The name and the manifest come first, since a user's checkpoint may well hold a params.json.
    if is_checkpoint_dir(folder.name) or MANIFEST in contents.files:
        return True
    at_any_depth = Listing(
        files={basename(name): size for name, size in contents.files.items()},
        folders=[basename(name) for name in contents.folders],
    )
    return bool(contents.files) and not is_trial_dir(at_any_depth) and not has_driver_files(at_any_depth)


def _read_with_manifest(inspection: Inspection) -> None:
    folder = inspection.folder
    manifest = inspection.manifest = read_valid_manifest(folder)
    user_files = {
        name: Item("file", entry.size, entry.hash)
        for name, entry in manifest.files.items()
        if not name.startswith(f"{PACKAGE_DIR}/")
    }
    has_automatic_state = len(user_files) < len(manifest.files)
    if has_automatic_state:
        inspection.attributes = list_contents(folder)  # which also verifies every file
    elif damage := find_damage(folder, manifest):
        raise CheckpointDamaged(f"{folder.name}/{damage[0].name} {damage[0].found}")
    inspection.user_files = user_files
