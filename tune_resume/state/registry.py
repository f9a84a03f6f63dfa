"""Which handler saves an object of a given type, and which restores a node of a given stored kind."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from tune_resume.errors import UnsupportedVersion
from tune_resume.state import values
from tune_resume.state.arrays.base import Array, ArrayLibrary, StackableArrayLibrary
from tune_resume.state.format.document import Node
from tune_resume.state.handlers import (
    accelerate_fabric,
    boosting,
    containers,
    data_loaders,
    datasets,
    fallback,
    flax,
    getstate,
    jax,
    keras,
    numerical,
    objects,
    process,
    registered,
    simulators,
    stable_baselines,
    torch_modules,
    torch_tensors,
    vector_envs,
)
from tune_resume.state.handlers.base import Handler, Registration
from tune_resume.state.names import module_name

# To support another library, write a module in handlers/ and add its list here.
BUILT_IN = [
    *containers.REGISTRATIONS,
    *getstate.REGISTRATIONS,
    *objects.REGISTRATIONS,
    *registered.REGISTRATIONS,
    *process.REGISTRATIONS,
    *numerical.REGISTRATIONS,
    *torch_tensors.REGISTRATIONS,
    *torch_modules.REGISTRATIONS,
    *datasets.REGISTRATIONS,
    *data_loaders.REGISTRATIONS,
    *accelerate_fabric.REGISTRATIONS,
    *keras.REGISTRATIONS,
    *stable_baselines.REGISTRATIONS,
    *vector_envs.REGISTRATIONS,
    *simulators.REGISTRATIONS,
    *jax.REGISTRATIONS,
    *flax.REGISTRATIONS,
    *boosting.REGISTRATIONS,
]


class Registry:
    def __init__(self, registrations: Iterable[Registration] = ()) -> None:
        self._by_kind: dict[str, Handler] = {}
        self._by_exact_type: dict[type, Handler] = {}
        self._by_base_class: dict[type, Handler] = {}
        self._by_class_name: dict[str, Handler] = {}
        self._by_column_form: dict[str, StackableArrayLibrary] = {}
        self._cached_lookup = functools.lru_cache(4096)(self._find_for_type)
        self.for_type: Callable[[type], Handler] = self._cached_lookup
        for registration in registrations:
            self.add(registration)

    def add(self, registration: Registration) -> None:
        """Raises `ValueError`, and changes nothing, if another handler has the stored kind or a type."""
        handler = registration.handler
        claims: list[tuple[dict[Any, Any], Any, Any]] = []  # (table, key, value)
        if handler.is_stored:
            claims.append((self._by_kind, handler.kind, handler))
        claims += [(self._by_exact_type, cls, handler) for cls in registration.exact_types]
        claims += [(self._by_base_class, cls, handler) for cls in registration.base_classes]
        claims += [(self._by_class_name, name, handler) for name in registration.class_names]
        if isinstance(handler.array_library, StackableArrayLibrary):
            claims.append((self._by_column_form, handler.array_library.column_form, handler.array_library))
        for table, key, value in claims:
            if table.get(key, value) is not value:
                raise ValueError(
                    f"Cannot register {type(value).__name__} for {key!r}: {type(table[key]).__name__} is "
                    "already registered for it. Each stored kind and each type can have only one handler."
                )
        for table, key, value in claims:
            table[key] = value
        self._cached_lookup.cache_clear()

    def add_functions(self, cls: type, functions: registered.StateFunctions) -> None:
        """What `tune_resume.register` was given."""
        registered.REGISTERED.functions[cls] = functions
        self._cached_lookup.cache_clear()

    def _find_for_type(self, cls: type) -> Handler:
        if registered.REGISTERED.functions_for(cls):
            return registered.REGISTERED
        if cls in self._by_exact_type:
            return self._by_exact_type[cls]
        for base, handler in self._by_base_class.items():
            if issubclass(cls, base):
                return handler
        matches = [
            (self._by_class_name[name], base)
            for base in cls.__mro__
            for name in _names_to_match(base)
            if name in self._by_class_name
        ]
        if matches:
            # Among equal priorities `max` takes the first, which is the most derived class.
            handler, base = max(matches, key=lambda match: match[0].match_priority)
            return handler.for_class(cls, base)
        return fallback.default_handler(cls)

    def for_node(self, node: Node) -> Handler:
        try:
            return self._by_kind[node["kind"]]
        except KeyError:
            raise UnsupportedVersion(
                f"The checkpoint stores {node.get('path') or 'an object'} as the kind {node['kind']!r}, "
                "which this release has no handler for. Upgrade tune_resume to the release that saved it."
            ) from None

    def library_for_column(self, form: str) -> StackableArrayLibrary | None:
        """None unless columns of this form are stacked arrays."""
        return self._by_column_form.get(form)

    def handlers(self) -> list[Handler]:
        return list(self._by_kind.values())


def _names_to_match(cls: type) -> tuple[str, str]:
    module = module_name(cls)
    return f"{module}.{cls.__name__}", f"{module.partition('.')[0]}.{cls.__name__}"


REGISTRY = Registry(BUILT_IN)
handler_for_type = REGISTRY.for_type
handler_for_node = REGISTRY.for_node


def library_of(array: Array) -> ArrayLibrary:
    library = REGISTRY.for_type(type(array)).array_library
    if library is None:
        raise TypeError(f"A {type(array).__qualname__} was given as an array, but it has no array library.")
    return library


def can_restore_in_place(obj: Any) -> bool:
    """False for what a restore can only replace, which leaves the caller's variable as it was."""
    return values.encode(obj) is values.NOT_PLAIN and REGISTRY.for_type(type(obj)).restores_in_place
