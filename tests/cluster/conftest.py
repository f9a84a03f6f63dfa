import pytest
from ray.cluster_utils import Cluster
from ray.util import get_node_ip_address

from tests.cluster.study import Study


@pytest.fixture(scope="module")
def cluster():
    assert get_node_ip_address() == "127.0.0.1"
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 2, "include_dashboard": False})
    yield cluster
    cluster.shutdown()


@pytest.fixture
def study(cluster, tmp_path):
    """Makes a study from the keys of its plan; see driver.py and trainables.py."""
    studies = []

    def make(**plan):
        (stage := tmp_path / str(len(studies))).mkdir()
        studies.append(Study(stage, cluster.address, **plan))
        return studies[-1]

    yield make
    for made in studies:
        made.close()
