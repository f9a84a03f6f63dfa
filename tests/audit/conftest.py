import shutil
from contextlib import suppress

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


@pytest.fixture
def symbolic_links(tmp_path_factory):
    """Windows makes them only with a privilege, and Wine reports success but makes none."""
    link = tmp_path_factory.mktemp("links") / "link"
    with suppress(OSError):
        link.symlink_to(".")
    if not link.is_symlink():
        pytest.skip("needs symbolic links")
