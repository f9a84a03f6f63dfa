import itertools

import pytest

from tune_resume.checkpoint.manifest import Manifest
from tune_resume.checkpoint.verify import open_verified
from tune_resume.checkpoint.writer import CheckpointWriter
from tune_resume.state.rng import seed_everything
from tune_resume.state.tracker import LiveState
from tune_resume.storage.path import StoragePath


@pytest.fixture
def trial(tmp_path):
    """Makes trials out of functions that return their attributes, with no Ray."""
    numbers = itertools.count()

    class Trial:
        def __init__(self, setup, config=None, **options):
            seed_everything(0)
            self.config, self.state = config or {}, LiveState(**options)
            self.roots = setup(config) if config else setup()
            self.state.note_setup(self.roots)

        def __getitem__(self, name):
            return self.roots[name]

        def capture(self, detached=False):
            return self.state.capture(self.roots, detached)

        def save(self, capture=None):
            capture = capture or self.capture()
            place = StoragePath.at(tmp_path / f"checkpoint_{next(numbers):06d}")
            with CheckpointWriter(place, StoragePath.at(tmp_path / "pool")) as writer:
                capture.write(writer)
                writer.commit(Manifest("e", "t", 1, config=self.config, pickled=capture.pickled))
            return place

        def restore(self, place, **options):
            with open_verified(place, self.state.can_do_without) as verified:
                return self.state.restore(self.roots, verified, config=self.config, **options)

    return Trial
