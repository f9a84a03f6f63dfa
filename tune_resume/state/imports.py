"""Run code around the import of a module, so that this package never has to import it first."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import Any


class ImportHook:
    """Put it first in `sys.meta_path`. The usual finders locate the module, which loads inside `around()`."""

    def __init__(self, name: str, around: Callable[[], AbstractContextManager[None]]) -> None:
        self.name, self._around, self._searching = name, around, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self._searching:
            return None
        self._searching = True  # `find_spec` below asks this hook again
        try:
            spec: Any = find_spec(name)
        finally:
            self._searching = False
        if spec:
            exec_module = spec.loader.exec_module

            def load(module: Any) -> None:
                with self._around():
                    exec_module(module)

            spec.loader.exec_module = load
        return spec
