import pytest

from tests.frameworks.harness import assert_script_resumes_exactly, assert_search_resumes_exactly

PROGRAM = "tests.frameworks.programs.with_numpy:train"


def test_an_exact_script_passes(tmp_path):
    assert_script_resumes_exactly(PROGRAM, tmp_path, kill_at=[2, 4], repeated=[2, 4], lr=0.1)


def test_a_script_that_loses_its_weights_fails(tmp_path):
    with pytest.raises(AssertionError) as failure:
        assert_script_resumes_exactly(
            PROGRAM, tmp_path, kill_at=[2, 4], repeated=[2, 4], lr=0.1, tracks_weights=False
        )
    assert "value == expected" in str(failure.traceback[-1].statement)


@pytest.mark.soak
def test_an_exact_search_passes_on_ray(tmp_path, cluster):
    assert_search_resumes_exactly(PROGRAM, tmp_path, cluster, kill_at=2, repeated=[2])
