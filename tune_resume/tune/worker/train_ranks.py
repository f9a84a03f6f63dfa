"""A Tune trial as the workers of its Ray Train run see it. `train_run.py` is the trial's own side."""

import asyncio
import functools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import ray

from tune_resume.checkpoint.history import checkpoint_number
from tune_resume.errors import CannotResume
from tune_resume.storage.path import StoragePath
from tune_resume.trial.rank import current_rank


@dataclass(frozen=True)
class TrialFacts:
    trial_id: str
    config: Mapping[str, Any]
    folder: StoragePath | None
    pool: StoragePath | None


@dataclass(frozen=True)
class Message:
    """From rank 0, which then waits for the answer, as do the other ranks."""

    group: str  # the id of the workers' placement group; Ray Train makes a new one for each attempt
    result: dict[str, Any] | None = None  # None to say that the workers have started
    checkpoint: StoragePath | None = None


class Mailbox:
    """An actor between the ranks and the trial, whose own actor is busy while it waits for a result."""

    def __init__(self, checkpoint: StoragePath | None) -> None:
        self._checkpoint = checkpoint
        self._messages: asyncio.Queue[Message | None] = asyncio.Queue()
        self._answers: Counter[str] = Counter()
        self._is_stopped = False
        self._changed = asyncio.Condition()

    async def send(self, message: Message | None) -> None:
        """None says that the run has ended."""
        if message and message.checkpoint:
            self._checkpoint = message.checkpoint
        self._messages.put_nowait(message)

    async def receive(self) -> Message | None:
        return await self._messages.get()

    async def last_checkpoint(self) -> StoragePath | None:
        return self._checkpoint

    async def answer(self, group: str) -> None:
        async with self._changed:
            self._answers[group] += 1
            self._changed.notify_all()

    async def stop(self) -> None:
        async with self._changed:
            self._is_stopped = True
            self._changed.notify_all()

    async def may_go_on(self, group: str, messages: int) -> bool:
        """Waits for the answer to the group's last message. Every rank gets the same one."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._answers[group] >= messages or self._is_stopped)
            return self._answers[group] >= messages


class TrialStopped(SystemExit):
    """Tune has paused or ended the trial. As in `tune.report`, `except Exception` does not catch it."""


class RankTrial:
    """The `TuneTrial` of one rank. Every rank reports, and rank 0's result is the one that Tune gets."""

    current: "RankTrial | None" = None

    def __init__(self, facts: TrialFacts, highest_checkpoint_number: int, mailbox: Any) -> None:
        from ray import train

        self.trial_id, self.config = facts.trial_id, facts.config
        self.folder, self.pool = facts.folder, facts.pool
        # Not the one that the trial began with: Ray Train may have restarted its workers since.
        self.checkpoint: StoragePath | None = ray.get(mailbox.last_checkpoint.remote())
        self.highest_checkpoint_number = highest_checkpoint_number
        if self.checkpoint and self.checkpoint.parent == self.folder:
            number = checkpoint_number(self.checkpoint.name) or 0
            self.highest_checkpoint_number = max(highest_checkpoint_number, number)
        self.world_size: int = train.get_context().get_world_size()
        if self.world_size > 1 and current_rank() is None:
            raise CannotResume(
                f"The trainer's {self.world_size} workers have no torch.distributed process group, so each "
                "would save on its own. Give fit() a TorchTrainer."
            )
        self._is_first_rank = train.get_context().get_world_rank() == 0
        self._group: str = ray.get_runtime_context().get_placement_group_id()
        self._mailbox = mailbox
        self._messages = 0
        self._held_back: dict[str, Any] | None = None

    def report(self, result: dict[str, Any], checkpoint: StoragePath | None) -> None:
        self._send_held_back()
        self._send(result, checkpoint)

    def report_later(self, result: dict[str, Any]) -> None:
        self._held_back = result

    def run(self, train_function: Callable[[], Any]) -> Any:
        RankTrial.current = self
        try:
            self._send(None, None)
            returned = train_function()
            self._send_held_back()
            return returned
        except TrialStopped:
            return None  # so that Ray Train ends the run in good order, and does not retry it
        finally:
            RankTrial.current = None

    def _send_held_back(self) -> None:
        result, self._held_back = self._held_back, None
        if result is not None:
            self._send(result, None)

    def _send(self, result: dict[str, Any] | None, checkpoint: StoragePath | None) -> None:
        self._messages += 1
        if self._is_first_rank:
            ray.get(self._mailbox.send.remote(Message(self._group, result, checkpoint)))
        if not ray.get(self._mailbox.may_go_on.remote(self._group, self._messages)):
            raise TrialStopped


def within_trial(
    train_function: Callable[..., Any], facts: TrialFacts, highest_checkpoint_number: int, mailbox: Any
) -> Callable[..., Any]:
    @functools.wraps(train_function)  # Ray Train reads the signature, to see whether it takes a config
    def on_each_rank(*config: Any) -> Any:
        trial = RankTrial(facts, highest_checkpoint_number, mailbox)
        return trial.run(functools.partial(train_function, *config))

    return on_each_rank
