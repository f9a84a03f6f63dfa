"""The base for a library's objects of which a few attributes belong to the process or to the code."""

from typing import Any

from tune_resume.state.handlers.base import Handler, Parts, SaveContext
from tune_resume.state.handlers.getstate import LibraryBaseHandler
from tune_resume.state.handlers.objects import OBJECT, ObjectHandler


class MostAttributesHandler(ObjectHandler):
    """Saves every attribute but those in `of_this_process`, which stay as they are."""

    is_generic = False
    of_this_process: tuple[str, ...] = ()

    def for_class(self, cls: type, matched: type) -> Handler:
        usual = LibraryBaseHandler(self.kind).for_class(cls, matched)
        return self if usual is OBJECT else usual  # the user's own `__getstate__` still counts

    def parts(self, obj: Any) -> Parts:
        parts = super().parts(obj)
        return {label: part for label, part in parts.items() if label[1:] not in self.of_this_process}

    def column_key(self, obj: Any, context: SaveContext) -> None:
        return None
