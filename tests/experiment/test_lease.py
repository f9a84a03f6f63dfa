import os
import socket
import time
from types import SimpleNamespace

import psutil
import pytest

from tune_resume import CannotResume
from tune_resume.experiment import lease
from tune_resume.experiment.lease import EXPIRY_S, Lease, live_driver
from tune_resume.storage.layout import LEASE
from tune_resume.storage.path import StoragePath
from tune_resume.storage.records import decode_record, encode_record


@pytest.fixture
def experiment(tmp_path):
    return StoragePath.at(tmp_path)


@pytest.fixture
def clock(monkeypatch):
    """A clock for the module on which sleeping takes no time."""
    clock = SimpleNamespace(now=0.0, while_asleep=lambda: None)

    def sleep(seconds):
        clock.now += seconds
        clock.while_asleep()

    monkeypatch.setattr(
        lease, "time", SimpleNamespace(time=lambda: clock.now, monotonic=lambda: clock.now, sleep=sleep)
    )
    return clock


def write_lease(experiment, **changes):
    holder = {
        "token": "other",
        "host": "elsewhere",
        "pid": 1,
        "born": 0,
        "folder": experiment.path,
        "beat": 0,
    }
    (experiment / LEASE).write(encode_record(holder | changes, 1))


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
        assert read_lease(experiment)["token"] != "other" and clock.now == 0


@pytest.mark.parametrize(("beat", "waited_s"), [(-100, 0), (-10, EXPIRY_S - 10), (3600, EXPIRY_S)])
def test_a_silent_driver_on_another_host_is_taken_over_when_its_lease_expires(
    experiment, clock, beat, waited_s
):
    write_lease(experiment, beat=beat)
    assert live_driver(experiment) == ("process 1 on elsewhere" if waited_s else None)
    with Lease(experiment):
        assert read_lease(experiment)["token"] != "other" and clock.now == waited_s


def test_a_driver_on_another_host_that_renews_its_lease_keeps_it(experiment, clock):
    write_lease(experiment)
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
