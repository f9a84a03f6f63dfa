"""Journals that format 1 stored give the same events, and the same decisions."""

from pathlib import Path

from tune_resume.search.hyperband.state import HyperBandState, Settings
from tune_resume.search.journal import read_journal
from tune_resume.search.journal_events import EVENT_TYPES, events_in
from tune_resume.storage.path import StoragePath

ROOT = Path(__file__).parents[2]


def test_it_replays_to_the_actions_that_its_driver_was_about_to_take():
    started, *events = events_in(read_journal(StoragePath.at(ROOT / "tests/frozen/format_1")).records)
    state = HyperBandState(Settings(**started.settings))
    state.replay(events)
    assert [state.action(trial).value for trial in state.trials] == ["wait", "wait", "stop", "run"]


def test_each_event_is_written_as_it_was_read():
    journals = list((ROOT / "tests/frozen/format_1_tuner").rglob("tune_resume/journal"))
    assert len(journals) == 6
    for journal in journals:
        records = read_journal(StoragePath.at(journal.parents[1])).records
        assert [{"n": n, **event.to_record()} for n, event in enumerate(events_in(records))] == records


def test_the_docs_list_every_kind_of_event():
    page = (ROOT / "docs/formats.md").read_text()
    assert [kind for kind in EVENT_TYPES if f"`{kind}`" not in page] == []
