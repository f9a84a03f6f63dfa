from pathlib import Path

import pytest

from tests.frameworks.harness import assert_script_resumes_exactly, assert_search_resumes_exactly, new_config
from tests.frameworks.processes import call, run

PROGRAMS = "tests.frameworks.programs.with_"
STATEFUL = {"use_stateful_dataloader": True}
SOAK = pytest.mark.soak


@pytest.mark.parametrize(
    ("library", "settings"),
    [
        ("accelerate", {"reader": "epochs", "loader": {"use_seedable_sampler": True}}),
        ("accelerate", {"reader": "epochs", "loader": STATEFUL, "tracks_accelerator": True}),
        ("accelerate", {"reader": "batches", "precision": "bf16", "has_scaler": True}),
        ("accelerate", {"reader": "batches", "is_stream": True}),
        ("fabric", {"reader": "epochs"}),
        ("fabric", {"reader": "batches", "has_scaler": True}),
        pytest.param("accelerate", {"reader": "epochs", "is_stream": True}, marks=SOAK),
        pytest.param("accelerate", {"reader": "batches", "loader": STATEFUL}, marks=SOAK),
        pytest.param(
            "accelerate", {"reader": "batches", "loader": {"use_seedable_sampler": True}}, marks=SOAK
        ),
    ],
    ids=str,
)
def test_a_script_is_exact_and_load_fills_a_plain_model(tmp_path, library, settings):
    config, value = assert_script_resumes_exactly(
        f"{PROGRAMS}{library}:train", tmp_path, kill_at=[4, 8], repeated=[4, 8], **settings
    )
    checkpoint = max(Path(config["folder"]).glob("checkpoint_*"))
    assert call(f"{PROGRAMS}{library}:load_weights", str(checkpoint)) == value["weights"]


@pytest.mark.parametrize(
    ("library", "loader"), [("accelerate", {}), ("accelerate", STATEFUL), ("fabric", {})]
)
def test_a_half_read_prepared_loader_is_refused(tmp_path, library, loader):
    config = new_config(tmp_path / "run", [3], reader="generator", loader=loader)
    run(f"{PROGRAMS}{library}:train", config)
    resumed = run(f"{PROGRAMS}{library}:train", config)
    assert resumed.exit_code == 1
    assert "half read: loader" in resumed.output


@pytest.mark.parametrize("library", ["accelerate", pytest.param("fabric", marks=SOAK)])
def test_a_search_on_ray(tmp_path, cluster, library):
    assert_search_resumes_exactly(f"{PROGRAMS}{library}:Train", tmp_path, cluster, kill_at=1, repeated=[1])
