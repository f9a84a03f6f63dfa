"""The storage contract of docs/storage.md, on every store."""

import pickle
import signal
import socketserver
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.storage import stores
from tune_resume import StorageUnavailable
from tune_resume.checkpoint import fallback
from tune_resume.checkpoint.fallback import CheckpointSelector
from tune_resume.checkpoint.history import (
    checkpoints,
    discard,
    ensure_identity,
    next_checkpoint,
    remove_leftovers,
    temporary_folders,
)
from tune_resume.checkpoint.manifest import Manifest
from tune_resume.checkpoint.verify import open_verified
from tune_resume.checkpoint.writer import CheckpointWriter
from tune_resume.experiment.lease import Lease, live_driver
from tune_resume.search.journal import Journal, archive_journal, read_journal
from tune_resume.search.journal_events import Resumed
from tune_resume.storage import object_store
from tune_resume.storage.object_store import ObjectStore
from tune_resume.storage.path import StoragePath

EMULATED = [pytest.param(kind, marks=pytest.mark.extra) for kind in stores.EMULATED]


@pytest.fixture(scope="module", params=[*stores.ON_DISK, *EMULATED])
def store(request, tmp_path_factory):
    with stores.running(request.param, tmp_path_factory.mktemp("store")) as where:
        yield request.param, where


@pytest.fixture
def folder(store, monkeypatch):
    monkeypatch.setattr(fallback, "REMOTE_RECHECK_S", 0)
    monkeypatch.setattr(object_store, "RETRY_S", 5)
    return StoragePath(*stores.connect(*store)) / uuid.uuid4().hex


@pytest.fixture
def elsewhere(store, folder):
    """The same folder through another client, as another process has it."""
    return StoragePath(stores.connect(*store)[0], folder.path)


def begin_save(trial, data):
    writer = CheckpointWriter(next_checkpoint(trial))
    (writer.folder / "own").write_bytes(data)
    writer.add_user_files()
    return writer


def save(trial, iteration):
    identity, target = ensure_identity(trial, "a"), next_checkpoint(trial)
    with begin_save(trial, b"own") as writer:
        writer.write("model/weights", lambda: [b"weights ", str(iteration).encode()])
        writer.commit(Manifest(identity.experiment_id, "a", iteration))
    return target


def resume(trial):
    """The weights that a resume loads, what it skipped as damaged, and what killed saves have left."""
    loaded = []

    def load(checkpoint):
        with open_verified(checkpoint) as verified:
            loaded.append((verified.folder / "model/weights").read_bytes())
            return verified.manifest

    selector = CheckpointSelector(trial, ensure_identity(trial, "a"), None, {})
    skipped = selector.load_newest_intact(load).skipped
    return loaded, skipped, selector.unfinished + temporary_folders(trial)


def test_a_listing_shows_what_another_client_has_written_and_removed(folder, elsewhere):
    (folder / "first").write(b"1")
    assert folder.names() == ["first"] and not (folder / "a").exists()
    (elsewhere / "a/b/deep").write(b"22")
    (elsewhere / "ab").write(b"")
    (elsewhere / "first").write(b"longer")
    assert [(e.base_name, e.is_file) for e in (folder / "a").entries()] == [("b", False)]
    assert folder.names() == ["a", "ab", "first"] and (folder / "a").exists()
    assert (folder / "first").read() == b"longer" and (folder / "ab").read() == b""
    sizes = {entry.path.removeprefix(folder.path): entry.size for entry in folder.entries(recursive=True)}
    assert sizes == {"/a": None, "/a/b": None, "/a/b/deep": 2, "/ab": 0, "/first": 6}
    (elsewhere / "a").remove()
    assert folder.names() == ["ab", "first"]


def test_what_is_absent_is_said_to_be(folder):
    (folder / "present").write(b"1")
    absent = folder / "absent"
    assert not absent.exists() and absent.names() == []
    absent.remove()
    with pytest.raises(FileNotFoundError):
        absent.read()


def test_midway_through_a_write_the_old_bytes_are_there(folder, elsewhere):
    seen = []

    def chunks():
        yield b"n"
        seen.append((elsewhere / "file").read())  # what a kill at this moment would leave
        yield b"ew"

    (folder / "file").write(b"old")
    (folder / "file").write_chunks(chunks)
    assert seen == [b"old"] and (elsewhere / "file").read() == b"new" and folder.names() == ["file"]


def test_ctrl_c_during_a_write_leaves_the_old_bytes_or_the_new(folder):
    def chunks():
        yield b"n"
        signal.raise_signal(signal.SIGINT)
        time.sleep(0.01)
        yield b"ew"

    (folder / "file").write(b"old")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            (folder / "file").write_chunks(chunks)
    finally:
        signal.signal(signal.SIGINT, before)
    assert (folder / "file").read() in (b"old", b"new") and folder.names() == ["file"]


def test_a_save_counts_only_once_it_is_committed_and_a_killed_one_is_removed(folder, elsewhere):
    first = save(folder, 1)
    killed = begin_save(folder, b"large")
    loaded, skipped, leftovers = resume(elsewhere)
    assert (loaded, skipped, len(leftovers)) == ([b"weights 1"], [], 1)
    remove_leftovers(leftovers)
    assert elsewhere.names() == [first.name, "tune_resume_trial.json"]
    killed.close()
    save(folder, 2)
    discard(first)
    assert resume(elsewhere) == ([b"weights 2"], [], []) and not first.exists()


def test_a_save_that_commits_after_it_was_taken_for_killed_stays(folder, elsewhere):
    identity = ensure_identity(folder, "a")
    with begin_save(folder, b"slow") as writer:
        _, _, leftovers = resume(elsewhere)
        writer.write("model/weights", lambda: [b"late"])
        writer.commit(Manifest(identity.experiment_id, "a", 1))
    remove_leftovers(leftovers)
    assert leftovers and resume(elsewhere) == ([b"late"], [], [])


def test_a_damaged_checkpoint_is_passed_over_and_kept_without_being_copied(folder, elsewhere, monkeypatch):
    def move_only_new_files(backend, source, target):
        assert "checkpoint_" not in source, "S3 refuses to move a large file"
        move(backend, source, target)

    intact, damaged = save(folder, 1), save(folder, 2)
    (damaged / "model/weights").write(b"weights X")
    move = ObjectStore.move
    with monkeypatch.context() as patch:
        patch.setattr(ObjectStore, "move", move_only_new_files)
        loaded, skipped, leftovers = resume(elsewhere)
    assert (loaded, leftovers) == ([b"weights 1"], []) and "model/weights has hash" in skipped[0]
    assert resume(folder) == ([b"weights 1"], [], [])
    assert checkpoints(folder) == [intact] and next_checkpoint(folder).name == "checkpoint_000002"
    kept = [entry.path for entry in folder.entries(recursive=True) if entry.base_name == "weights"]
    assert {StoragePath(folder.fs, path).read() for path in kept} == {b"weights 1", b"weights X"}


def test_the_journal_and_the_lease_are_seen_by_another_client(folder, elsewhere):
    with Lease(folder):
        journal = Journal(folder, [])
        for count in (1, 2):
            journal.append([Resumed()])
            assert len(read_journal(elsewhere).records) == count
        assert live_driver(elsewhere)
        archive_journal(folder, "earlier")
    assert not live_driver(elsewhere) and not read_journal(elsewhere).records
    assert (elsewhere / "tune_resume").names() == ["earlier"]
    assert (elsewhere / "tune_resume/earlier/000000000.jsonl").read().count(b"\n") == 2


@pytest.mark.parametrize("kind", EMULATED)
def test_an_outage_is_not_taken_for_an_absent_file(kind, monkeypatch):
    monkeypatch.setattr(object_store, "RETRY_S", -1)
    # It accepts each connection, and closes it without an answer.
    with socketserver.TCPServer(("127.0.0.1", 0), socketserver.BaseRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        file = StoragePath(stores.client(kind, server.server_address[1]), "bucket/folder/file")
        actions = [file.exists, file.read, file.parent.names, file.remove, lambda: file.write(b"1")]
        with ThreadPoolExecutor(len(actions)) as executor:  # since Azure's client pauses between its retries
            errors = [future.exception() for future in list(map(executor.submit, actions))]
        server.shutdown()
    assert [type(error) for error in errors] == [StorageUnavailable] * len(actions), errors


@pytest.mark.parametrize("kind", EMULATED)
def test_a_client_that_is_sent_to_a_worker_keeps_its_endpoint_and_keys(kind):
    sent = pickle.dumps(stores.client(kind, 1))
    key = {"gcs": b"anonymous", "azure": stores.AZURE_KEY.encode()}.get(kind, b"dummy")
    assert b"127.0.0.1:1" in sent and key in sent
