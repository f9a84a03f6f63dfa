import ctypes
import pickle
import threading

import cloudpickle
import numpy as np
import pytest

from tune_resume import ResumableTrainable, StateMismatch, UnsavableState, check_resume, load, register
from tune_resume.state.handlers.registered import REGISTERED
from tune_resume.state.registry import REGISTRY
from tune_resume.tune.worker.registrations import Registrations


class Simulator:
    def __init__(self):
        self.handle = ctypes.pointer(ctypes.c_int(0))


class Faster(Simulator):
    pass


def get_state(simulator):
    return {"position": np.array(simulator.handle[0])}


def set_state(simulator, state):
    simulator.handle[0] = int(state["position"])


def forget_registrations():
    REGISTERED.functions.clear()
    REGISTRY._cached_lookup.cache_clear()


@pytest.fixture(autouse=True)
def registered():
    register(Simulator, get_state, set_state)
    yield
    forget_registrations()


def setup_simulators():
    return {"one": Simulator(), "many": [Faster() for _ in range(300)]}


def test_a_registered_class_and_its_subclass_are_restored_in_place(trial):
    first, second = trial(setup_simulators), trial(setup_simulators)
    first["one"].handle[0], first["many"][299].handle[0] = 5, 7
    saved, one, last = first.save(), second["one"], second["many"][299]
    assert second.restore(saved) == []
    assert (one.handle[0], last.handle[0]) == (5, 7) and second["one"] is one and second["many"][299] is last
    load(saved.path, one=(fresh := Simulator()))
    assert fresh.handle[0] == 5


def test_registering_again_replaces_the_functions(trial):
    register(Simulator, lambda sim: sim.handle[0], lambda sim, at: sim.handle.__setitem__(0, at + 100))
    first, second = trial(setup_simulators), trial(setup_simulators)
    second.restore(first.save())
    assert second["one"].handle[0] == 100


def test_a_checkpoint_that_needs_a_missing_registration_is_refused_by_name(trial):
    saved = trial(lambda: {"agent": {"sim": Simulator()}}).save()
    forget_registrations()
    message = r"unregistered: agent\.sim .* tune_resume\.register\(Simulator, "
    with pytest.raises(StateMismatch, match=message):
        trial(lambda: {"agent": {"sim": Simulator()}}).restore(saved)
    with pytest.raises(StateMismatch, match=message):
        load(saved.path, agent={"sim": Simulator()})


def test_an_object_that_a_step_made_is_refused(trial):
    run = trial(setup_simulators)
    run.roots["one"] = Simulator()
    with pytest.raises(UnsavableState, match="one is a Simulator that was made after setup"):
        run.capture()


@pytest.mark.parametrize("broken", [lambda sim: None, lambda sim: sim, lambda sim: 1 / 0])
def test_a_get_state_that_gives_no_state_is_refused(trial, broken):
    register(Simulator, broken, set_state)
    with pytest.raises(UnsavableState, match="one is a Simulator, .* Fix the get_state"):
        trial(setup_simulators).capture()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((Simulator(), get_state, set_state), TypeError, "not a class"),
        ((dict, get_state, set_state), ValueError, "cls=dict"),
        ((Simulator, "get_state", set_state), TypeError, r"get_state='get_state', .* get_state\(obj\)"),
        ((Simulator, set_state, get_state), TypeError, "The order is"),
        ((Simulator, get_state, None), TypeError, r"set_state\(obj, state\)"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(arguments, error, message):
    with pytest.raises(error, match=message):
        register(*arguments)
    assert REGISTERED.functions == {Simulator: (get_state, set_state)}


def test_a_registration_that_cannot_be_pickled_is_a_warning_and_the_rest_are_sent(caplog):
    lock = threading.Lock()
    register(Faster, lambda sim: lock.locked(), set_state)
    sent = cloudpickle.dumps(Registrations())
    forget_registrations()
    pickle.loads(sent)
    assert list(REGISTERED.functions) == [Simulator]
    assert "The registration of Faster cannot be sent" in caplog.text


def test_a_function_may_refer_to_the_trainable_that_carries_it():
    class Train(ResumableTrainable):
        pass

    register(Faster, lambda sim: Train.__name__, set_state)
    sent = cloudpickle.dumps(Train)
    forget_registrations()
    pickle.loads(sent)
    assert REGISTERED.functions[Faster].get_state(None) == "Train"


class Train(ResumableTrainable):
    def setup(self, config):
        self.simulator = Simulator()

    def step(self):
        self.simulator.handle[0] += 1
        return {"position": self.simulator.handle[0]}


@pytest.mark.slow
def test_the_registration_reaches_the_new_process_of_check_resume():
    check_resume(Train, steps=1)
