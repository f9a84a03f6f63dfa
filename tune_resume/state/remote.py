"""How a trial's Ray actors are reached. It is a protocol, so that this package does not import Ray."""

from typing import Any, Protocol


class Remote(Protocol):
    def owns(self, handle: Any) -> bool:
        """Whether this process made the actor."""

    def call(self, handle: Any, name: str, method: str, *arguments: Any) -> Any:
        """Run a method of `ActorState` inside the actor. `name` is the attribute, for errors."""

    def wait_for_messages(self, actors: dict[str, Any], is_saving: bool) -> None:
        """Wait until the calls that these actors, by attribute, have made to each other are done."""
