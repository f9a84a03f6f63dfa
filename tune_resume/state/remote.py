"""What the state needs from whoever can reach a trial's actors."""

from typing import Any, Protocol


class Remote(Protocol):
    def owns(self, handle: Any) -> bool:
        """Whether this process made the actor."""

    def call(self, handle: Any, name: str, method: str, *arguments: Any) -> Any:
        """Run a method of `ActorState` inside the actor. `name` is the attribute, for errors."""
