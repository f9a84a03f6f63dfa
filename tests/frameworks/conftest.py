import os

import pytest

pytest.register_assert_rewrite("tests.frameworks.harness")

os.environ["OMP_NUM_THREADS"] = "1"  # as in a Ray worker, so that sums have the same order everywhere
os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(scope="session")
def cluster():
    """One cluster for every library's search. Put `on_ray` in the name of a test that uses it."""
    from ray.cluster_utils import Cluster
    from ray.util import get_node_ip_address

    assert get_node_ip_address() == "127.0.0.1"
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 2, "include_dashboard": False})
    yield cluster
    cluster.shutdown()
