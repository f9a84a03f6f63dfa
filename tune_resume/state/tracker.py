"""The state of one trial: remember what `setup` built, save it, and restore it."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tune_resume.checkpoint.manifest import FileEntry
from tune_resume.checkpoint.verify import Verified
from tune_resume.errors import StateMismatch, UnsavableState
from tune_resume.state import gradients
from tune_resume.state.arrays.safetensors import fingerprint
from tune_resume.state.format.document import StateFiles
from tune_resume.state.format.ranks import state_files
from tune_resume.state.paths import as_names, misspelt_names, relative_to
from tune_resume.state.registry import handler_for_node, library_of
from tune_resume.state.remote import Remote
from tune_resume.state.restore.build import Builder
from tune_resume.state.restore.load_policy import LoadPolicy
from tune_resume.state.restore.plan import Plan
from tune_resume.state.restore.policy import Policy
from tune_resume.state.restore.reader import Reader
from tune_resume.state.restore.replaced import Replacement, update_holders
from tune_resume.state.restore.request import Request
from tune_resume.state.restore.resume_policy import ResumePolicy
from tune_resume.state.rng import get_rng_state, set_rng_state
from tune_resume.state.save.baseline import Baseline
from tune_resume.state.save.capture import MIN_SHARED_BYTES, Capture
from tune_resume.state.save.last_setup import watch_weights
from tune_resume.state.save.overrides import Overrides
from tune_resume.state.save.staging import Staging
from tune_resume.state.save.walk import Walk
from tune_resume.storage.configs import changed_keys, config_to_json
from tune_resume.storage.layout import PACKAGE_DIR

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedRestore:
    plan: Plan
    files: StateFiles
    actors: list[int]  # the nodes of the actors that have prepared their own restore


class LiveState:
    """Saves and restores `roots`, a dict of the trial's top-level attributes by name.

    Args:
        not_saved: The paths to leave out.
        strict: Whether an object that cannot be saved is an error. If not, it is a warning.
        remote: Reaches the Ray actors that the trial created.
        owner: The object that has these attributes. References to it are not followed.
    """

    def __init__(
        self,
        not_saved: Iterable[str] = (),
        strict: bool = True,
        remote: Remote | None = None,
        owner: Any = None,
    ) -> None:
        self._not_saved, self._strict = as_names(not_saved), strict
        self._remote, self._owner = remote, owner
        self._overrides = Overrides()
        self._replacements: list[Replacement] = []  # from `apply`, for `finish_restore`
        self._baseline = Baseline(self._walk({}, {}, None))
        self._roots: dict[str, Any] = {}
        self._rebuilt: dict[str, np.ndarray] = {}  # array bytes for damaged files, by file hash
        self._staging = Staging()
        self._warned: set[str] = set()

    def note_setup(self, roots: dict[str, Any]) -> None:
        """Call this right after the user's `setup`, to remember what it built."""
        gradients.install_optimizer_hook()
        self._roots, self._overrides = dict(roots), Overrides()
        walk = self._walk(self._roots, {}, None)
        self._baseline = Baseline(walk)
        watch_weights(walk)
        for _, handle, path in _actors(walk):
            self._call_actor(handle, path, "note_setup", relative_to(path, self._not_saved), self._strict)

    def walk(self, roots: dict[str, Any]) -> Walk:
        """The objects that a save would hold now."""
        return self._walk(roots, {}, self._baseline.walk)

    # Saving

    def refusals(self, roots: dict[str, Any], other_names: Iterable[str] = ()) -> dict[str, str]:
        """The reason for each object that cannot be saved, by path."""
        walk = self.walk(roots)
        for warning in misspelt_names(self._not_saved, {*walk.left_out, *other_names}, walk.paths()):
            logger.warning("%s", warning)
        for _, handle, path in _actors(walk):
            walk.refusals |= _prefixed(path, self._call_actor(handle, path, "refusals"))
        return walk.refusals

    def refuse(self, refusals: dict[str, str]) -> None:
        """Raise `UnsavableState` for these or, if not strict, warn once about each."""
        messages = {
            path: f"{path} {reason}, or list {_listable(path)!r} in not_saved."
            for path, reason in refusals.items()
            if path not in self._not_saved
        }
        if self._strict and messages:
            raise UnsavableState("\n".join(messages.values()))
        for path in messages.keys() - self._warned:
            logger.warning(
                "Not saved automatically, so your save_checkpoint must save it: %s", messages[path]
            )
        self._warned.update(messages)

    def check(self, roots: dict[str, Any], other_names: Iterable[str] = ()) -> None:
        """Refuse what a save would refuse, without saving. `not_saved` may also list `other_names`."""
        self.refuse(self.refusals(roots, other_names))

    def capture(self, roots: dict[str, Any], detached: bool = False) -> Capture:
        """Unless `detached`, the capture holds the live arrays, so write it before training continues."""
        capture, refusals = self.capture_with_refusals(roots)
        self.refuse(refusals)
        if detached:
            self._staging.replace_with_copies(capture.arrays)
        return capture

    def capture_with_refusals(self, roots: dict[str, Any]) -> tuple[Capture, dict[str, str]]:
        rng_state = get_rng_state()
        self._roots = dict(roots)
        walk = self._walk(roots, rng_state, self._baseline.walk)
        self._baseline.release_unreachable(walk)
        capture = Capture(walk, self._baseline, rng_state)
        actors = _actors(walk)
        if self._remote:
            self._remote.wait_for_messages({path: handle for _, handle, path in actors}, is_saving=True)
        for number, handle, path in actors:
            files, pickled, refusals = self._call_actor(handle, path, "capture")
            capture.add_actor(number, files, pickled)
            walk.refusals |= _prefixed(path, refusals)
        return capture, walk.refusals

    # Restoring

    def can_do_without(self, name: str, entry: FileEntry) -> bool:
        """Whether a live array has exactly the bytes of a damaged file. If so, `restore` will use them."""
        if not entry.from_setup:
            return False
        for arrays in self._walk(self._roots, {}, self._baseline.walk).arrays.values():
            for array in arrays:
                library, header_size = library_of(array), entry.size - array.nbytes
                if 0 < header_size < MIN_SHARED_BYTES and fingerprint(array, library).hash == entry.hash:
                    self._rebuilt[entry.hash] = library.to_bytes(array).copy()
                    return True
        return False

    def restore(
        self,
        roots: dict[str, Any],
        verified: Verified,
        *,
        config: Mapping[str, Any] | None = None,
        allow_missing: Iterable[str] = (),
        only: Iterable[str] | None = None,
        user_chose_only: bool = False,
        allow_pickle: bool = True,
        then: Callable[[], None] | None = None,
        context: str = "",
        files: StateFiles | None = None,
        setup_changed: bool = False,
        before_changes: Callable[[], object] = lambda: None,
    ) -> list[str]:
        """Restore `roots` in place, and return warnings for the log.

        Args:
            config: The trial's config, to compare with the checkpoint's.
            only: Load just these paths, as `load` does. Without it, the whole trial resumes.
            user_chose_only: Whether the user wrote those paths, and so wants even the settings they name.
            then: Runs after the objects are restored and before the global random generators are.
            context: Added to the message of a `StateMismatch`.
            files: The state to restore, if it is not the checkpoint's first rank's.
            setup_changed: Whether to go on as after a change of the config, even if that is the same.
            before_changes: Runs once the objects are known to fit, before any is changed.
        """
        rebuilt = self._take_rebuilt_files(verified)
        policy: type[Policy]
        if only is None:
            policy = ResumePolicy
            config_changed = config is not None and bool(changed_keys(verified.manifest.config, config))
        else:
            policy, only = LoadPolicy, as_names(only)
            config_changed = config is not None  # a new trial's settings always come from its own config
        request = Request(config_changed or setup_changed, allow_pickle, only, as_names(allow_missing))
        if only is not None and config is not None:
            named = only if user_chose_only else ()
            request = replace(request, named_by_user=named, config_values=_leaves(config_to_json(config)))

        prepared = self.prepare(roots, files or state_files(verified), policy, request)
        if prepared.plan.problems:
            raise StateMismatch(_mismatch_message(verified, prepared.plan, context))
        before_changes()
        rng_state = self.apply(prepared, roots, rebuilt)
        if then:
            then()
        if rng_state:
            set_rng_state(rng_state)
        warnings = prepared.plan.warnings + self.finish_restore(roots)
        folder = f"{verified.source.name}/{PACKAGE_DIR}"
        return [f"{folder}/{name} is damaged; setup rebuilt it." for name in rebuilt] + warnings

    def prepare(
        self, roots: dict[str, Any], files: StateFiles, policy: type[Policy], request: Request
    ) -> PreparedRestore:
        """Changes no object, except that it builds a Keras model that is not built yet."""
        current = policy.select_objects(
            files,
            roots,
            self._baseline.walk,
            lambda stored: self._walk(dict(roots), {}, None, Overrides(stored)),
        )
        plan = Plan(policy(files, current.nodes, replace(request, not_saved=self._not_saved)), current)
        if not plan.policy.is_partial:
            plan.warnings += _no_longer_left_out(current, self._baseline.walk)
        live_actors = [
            number
            for number in plan.order
            if handler_for_node(plan.nodes[number]).is_actor and number in plan.live
        ]
        if self._remote:
            handles = {plan.nodes[number]["path"]: plan.live[number] for number in live_actors}
            self._remote.wait_for_messages(handles, is_saving=False)
        actors = [
            number for number in live_actors if self._prepare_actor(plan, number, files.of_actor(number))
        ]
        return PreparedRestore(plan, files, actors)

    def apply(self, prepared: PreparedRestore, roots: dict[str, Any], rebuilt: dict[str, np.ndarray]) -> Any:
        """Returns the saved state of the global random generators, for the caller to set last."""
        plan = prepared.plan
        self._baseline.forget_changes()
        for number in prepared.actors:
            self._call_actor(plan.live[number], plan.nodes[number]["path"], "apply")
        builder = Builder(plan, Reader(prepared.files, rebuilt), self._owner)
        rng_state = builder.build(roots)
        if plan.current is self._baseline.walk:
            self._replacements = builder.replacements()
            plan.live.clear()
        else:  # the plan's own walk holds the old objects too, so their holders cannot be counted
            update_holders(builder.replacements(), self._baseline)
        return rng_state

    def finish_restore(self, roots: dict[str, Any]) -> list[str]:
        """Call this once the owner holds the restored `roots`. Returns warnings."""
        replacements, self._replacements = self._replacements, []
        self._roots = dict(roots)
        return update_holders(replacements, self._baseline)

    def _take_rebuilt_files(self, verified: Verified) -> dict[str, np.ndarray]:
        by_hash, self._rebuilt = self._rebuilt, {}
        entries = verified.manifest.files
        return {
            name.removeprefix(f"{PACKAGE_DIR}/"): by_hash[entries[name].hash] for name in verified.rebuilt
        }

    def _prepare_actor(self, plan: Plan, number: int, files: StateFiles) -> bool:
        """False if the actor does not match and `allow_missing` leaves it as it is."""
        path, policy = plan.nodes[number]["path"], plan.policy
        data = {name: np.frombuffer(files.read(name), np.uint8) for name in files.names}
        problems, warnings = self._call_actor(
            plan.live[number], path, "prepare", data, type(policy), policy.request.for_actor(path)
        )
        if problems and policy.pairing.accept_if_allowed(path):
            return False
        # A problem reads "<category>: <path> ...", with a path relative to the actor.
        plan.problems += [problem.replace(": ", f": {path}.", 1) for problem in problems]
        plan.warnings += [f"In {path}: {warning}" for warning in warnings]
        return True

    def _walk(
        self,
        roots: dict[str, Any],
        rng_state: dict[str, Any],
        setup: Walk | None,
        overrides: Overrides | None = None,
    ) -> Walk:
        """Walks again as long as that avoids a refusal. Later walks start with what this one learned."""
        overrides = overrides or self._overrides
        while True:
            walk = Walk(roots, rng_state, setup, self._not_saved, self._remote, self._owner, overrides)
            # If not strict, the user saves what is refused, and counts on the rest being saved here.
            if not walk.refusals or not overrides.avoid(
                walk.refusals, walk.nodes, walk.objects, self._strict
            ):
                return walk

    def _call_actor(self, handle: Any, path: str, method: str, *arguments: Any) -> Any:
        assert self._remote
        return self._remote.call(handle, path, method, *arguments)


def _actors(walk: Walk) -> list[tuple[int, Any, str]]:
    """The node number, handle and path of each."""
    return [
        (number, walk.objects[number], node["path"])
        for number, node in enumerate(walk.nodes)
        if handler_for_node(node).is_actor
    ]


def _leaves(data: Any) -> frozenset[str]:
    """The `repr` of each number and string in JSON data."""
    if isinstance(data, dict):
        data = list(data.values())
    if isinstance(data, list):
        return frozenset(leaf for item in data for leaf in _leaves(item))
    return frozenset([repr(data)])


def _listable(path: str) -> str:
    """The path for `not_saved`. An item of a long container or a part of a pickle has no lasting one."""
    return re.split(r"\[#|:(?:\d+|state)\b", path)[0]


def _no_longer_left_out(current: Walk, setup: Walk) -> list[str]:
    """Warnings for the objects that this release saves, and the checkpoint left out."""
    if current is setup:
        return []
    paths = [path for _, handle, path in _actors(setup) if id(handle) not in current.numbers]
    paths += [
        node["path"]
        for node, obj in zip(current.nodes, current.objects, strict=True)
        if handler_for_node(node).stateless
        and id(obj) in setup.numbers
        and not handler_for_node(setup.nodes[setup.numbers[id(obj)]]).stateless
    ]
    return [f"{path} is not in the checkpoint, and stays as setup made it." for path in paths]


def _prefixed(actor_path: str, refusals: dict[str, str]) -> dict[str, str]:
    return {f"{actor_path}.{path}": reason for path, reason in refusals.items()}


def _mismatch_message(verified: Verified, plan: Plan, context: str) -> str:
    lines = [f"{verified.source} is intact, but does not fit what the code builds now. Nothing was loaded."]
    lines += [f"  {problem}" for problem in sorted(set(plan.problems))]
    own_files = [name for name in verified.manifest.files if not name.startswith(f"{PACKAGE_DIR}/")]
    own_files.sort(key=lambda name: "model" not in name)
    if own_files and plan.policy.is_partial:
        lines.append(
            f"The training code also saved files of its own there, such as {', '.join(own_files[:5])}. "
            "Load those with the library that wrote them."
        )
    if context:
        lines.append(context)
    lines.append(
        f"{plan.policy.mismatch_advice} `tune-resume inspect {verified.source}` shows what it holds."
    )
    return "\n".join(lines)
