"""Read the journal that a Safe scheduler wrote, and replay it to get the state of the search."""

from dataclasses import dataclass, field, fields
from typing import Any

from tune_resume.audit.read.field_types import check_field_types
from tune_resume.search.hyperband.state import HyperBandState, Settings
from tune_resume.search.journal import read_journal
from tune_resume.search.journal_events import JournalEvent, events_in
from tune_resume.search.state import SearchState
from tune_resume.storage.layout import JOURNAL
from tune_resume.storage.path import StoragePath


@dataclass
class ReplayedJournal:
    """Empty for an experiment that has no journal."""

    events: list[JournalEvent] = field(default_factory=list)
    search: SearchState = field(default_factory=SearchState)
    metric: str | None = None
    mode: str | None = None
    damage: str | None = None


def replay_journal(experiment_folder: StoragePath) -> ReplayedJournal:
    contents = read_journal(experiment_folder)
    journal = ReplayedJournal(damage=contents.damage)
    if not contents.records:
        return journal
    try:
        settings = contents.records[0]["settings"]
        journal.metric = _text_or_none(settings.get("metric"))
        journal.mode = _text_or_none(settings.get("mode"))
        events = events_in(contents.records)
        for event in events:
            check_field_types(event)
        search = _initial_state(settings)
        search.replay(events)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        journal.damage = f"{JOURNAL} holds events that are invalid or contradict each other ({error!r})"
    else:
        journal.events, journal.search = events, search
    return journal


def _initial_state(stored_settings: dict[str, Any]) -> SearchState:
    if stored_settings.get("scheduler") not in ("SafeBOHB", "SafeHyperBand"):
        return SearchState()
    known = {setting.name for setting in fields(Settings)}  # an older journal lacks those with a default
    settings = Settings(**{name: value for name, value in stored_settings.items() if name in known})
    check_field_types(settings)
    return HyperBandState(settings)


def _text_or_none(value: Any) -> str | None:
    return value if isinstance(value, str) else None
