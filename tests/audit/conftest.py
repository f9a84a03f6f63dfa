import shutil

import pytest

from tests.audit.folders import Study


@pytest.fixture(scope="session")
def _studies(tmp_path_factory):
    root = tmp_path_factory.mktemp("studies")
    Study(root / "finished")
    Study(root / "interrupted", steps=17)  # the winner is on its way from 3 to 9
    return root


@pytest.fixture
def finished(_studies, tmp_path):
    return shutil.copytree(_studies / "finished", tmp_path / "finished")


@pytest.fixture
def interrupted(_studies, tmp_path):
    return shutil.copytree(_studies / "interrupted", tmp_path / "interrupted")
