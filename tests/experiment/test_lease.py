import math
import os
import socket
import time
from types import SimpleNamespace

import psutil
import pytest

from tune_resume import CannotResume
from tune_resume.experiment import lease
from tune_resume.experiment.lease import EXPIRY_S, WATCH_S, Lease, live_driver
from tune_resume.storage.layout import LEASE
from tune_resume.storage.path import StoragePath
from tune_resume.storage.records import decode_record, encode_record

START = 1e9


@pytest.fixture
def experiment(tmp_path):
    return StoragePath.at(tmp_path)


@pytest.fixture
def clock(monkeypatch):
    """A clock for the module on which sleeping takes no time."""
    clock = SimpleNamespace(now=START, while_asleep=lambda: None)

    def sleep(seconds):
        clock.now += seconds
        clock.while_asleep()

    monkeypatch.setattr(
        lease, "time", SimpleNamespace(time=lambda: clock.now, monotonic=lambda: clock.now, sleep=sleep)
    )
    return clock


def write_lease(experiment, stored_at=None, **changes):
    holder = {
        "token": "other",
        "host": "elsewhere",
        "pid": 1,
        "born": 0,
        "folder": experiment.path,
        "beat": 0,
    }
    (experiment / LEASE).write(encode_record(holder | changes, 1))
    if stored_at is not None:  # by the store's clock
        os.utime((experiment / LEASE).path, (stored_at, stored_at))


def read_lease(experiment):
    return decode_record((experiment / LEASE).read(), LEASE)


def test_a_second_driver_is_refused_until_the_first_releases(experiment):
    with (
        Lease(experiment),
        pytest.raises(CannotResume, match=f"in use by a live driver .process {os.getpid()}"),
    ):
        Lease(experiment)
    assert live_driver(experiment) is None
    Lease(experiment).release()


def test_a_dead_driver_on_this_host_is_taken_over_at_once(experiment, clock):
    # Its process id now belongs to a process that started later.
    write_lease(
        experiment, host=socket.gethostname(), pid=os.getpid(), born=psutil.Process().create_time() - 60
    )
    with Lease(experiment):
        assert read_lease(experiment)["token"] != "other" and clock.now == START


@pytest.mark.parametrize(("ago_s", "waited_s"), [(100, WATCH_S), (10, EXPIRY_S - 10), (-3600, EXPIRY_S)])
def test_a_silent_driver_on_another_host_is_taken_over_when_its_lease_expires(
    experiment, clock, ago_s, waited_s
):
    write_lease(experiment, START - ago_s, beat=START - ago_s)
    assert live_driver(experiment) == ("process 1 on elsewhere" if ago_s < EXPIRY_S else None)
    with Lease(experiment):
        assert read_lease(experiment)["token"] != "other" and clock.now == START + waited_s


def test_an_old_lease_in_a_copied_folder_is_taken_over_at_once(experiment, clock):
    write_lease(experiment, START, folder="/the/original", beat=START - 86400)
    assert live_driver(experiment) is None
    with Lease(experiment):
        assert clock.now == START


@pytest.mark.parametrize("store_is_slow_too", [False, True])
def test_a_driver_whose_clock_is_slow_keeps_its_lease(experiment, clock, store_is_slow_too):
    def beat_if_due():
        if clock.now % lease.HEARTBEAT_S == 0:
            write_lease(experiment, clock.now - 7200 * store_is_slow_too, beat=clock.now - 7200)

    beat_if_due()
    clock.while_asleep = beat_if_due
    assert store_is_slow_too or live_driver(experiment)
    with pytest.raises(CannotResume, match="process 1 on elsewhere"):
        Lease(experiment)


def test_a_driver_in_a_container_with_this_hosts_name_is_known_by_its_heartbeat(experiment, clock):
    holder = {"host": socket.gethostname(), "pid": 2**30, "pid_namespace": "the container's"}
    clock.while_asleep = lambda: write_lease(experiment, clock.now, beat=clock.now, **holder)
    clock.while_asleep()
    assert live_driver(experiment)
    with pytest.raises(CannotResume, match="in use by a live driver"):
        Lease(experiment)
    clock.while_asleep = lambda: None
    Lease(experiment).release()


@pytest.mark.parametrize(
    "changes",
    [{"pid": "1"}, {"pid": -1}, {"pid": 10**30}, {"beat": None}, {"beat": 10**400}, {"born": math.nan}, None],
)
def test_a_malformed_lease_counts_as_none(experiment, changes):
    if changes:
        write_lease(experiment, host=socket.gethostname(), **changes)
    else:
        (experiment / LEASE).write(encode_record({}))
    assert live_driver(experiment) is None
    Lease(experiment).release()


@pytest.mark.parametrize("notices_first", [False, True])
def test_a_takeover_is_noticed_before_the_next_heartbeat(experiment, monkeypatch, notices_first):
    monkeypatch.setattr(lease, "POLL_S", 60)
    with Lease(experiment) as first:
        write_lease(experiment)
        if notices_first:
            with pytest.raises(CannotResume, match="Another driver has taken over"):
                first.check()
    assert read_lease(experiment)["token"] == "other"


def test_a_frozen_driver_stops_if_another_has_come_and_gone(experiment, clock, monkeypatch):
    monkeypatch.setattr(lease, "POLL_S", 60)
    with Lease(experiment) as first:
        (experiment / LEASE).remove()
        first.check()  # too soon for a takeover: someone has deleted the file
        clock.now += 2 * EXPIRY_S
        with pytest.raises(CannotResume, match="Another driver has taken over"):
            first.check()


def test_a_driver_on_another_host_that_renews_its_lease_keeps_it(experiment, clock):
    write_lease(experiment, START, beat=START)
    clock.while_asleep = lambda: write_lease(experiment, beat=clock.now)
    with pytest.raises(CannotResume, match="process 1 on elsewhere"):
        Lease(experiment)
    assert read_lease(experiment)["token"] == "other"


def test_a_driver_that_was_taken_over_stops_and_leaves_the_new_lease(experiment, monkeypatch):
    monkeypatch.setattr(lease, "POLL_S", 0.01)
    monkeypatch.setattr(lease, "HEARTBEAT_S", 0.05)
    with Lease(experiment) as first:
        first.check()
        with pytest.raises(CannotResume, match="Another driver has taken over"):
            for _ in range(100):
                write_lease(experiment)  # again each time, since a heartbeat under way can overwrite it
                time.sleep(0.1)
                first.check()
    assert read_lease(experiment)["token"] == "other"
