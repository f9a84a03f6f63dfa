import pytest
import torch

from tune_resume import Loop, UnsupportedVersion, load


def train(folder):
    for _ in Loop(folder, weight=(weight := torch.zeros(1))).steps(2):
        weight += 1
    return weight.item()


@pytest.mark.parametrize("version", ["1.13.1+cu117", "2.2.2"])
def test_an_old_torch_is_refused_before_the_first_step_and_by_load(tmp_path, monkeypatch, version):
    train(tmp_path / "earlier")
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(UnsupportedVersion, match=r"needs torch 2\.3 or later") as refusal:
        next(Loop(tmp_path / "new").steps(1))
    assert version in str(refusal.value)
    with pytest.raises(UnsupportedVersion):
        load(tmp_path / "earlier", weight=(weight := torch.zeros(1)))
    assert weight.item() == 0


@pytest.mark.parametrize("version", ["2.3.0", "2.10.0a0+git1a2b3c4", "3.0.0.dev20300101"])
def test_any_later_build_is_accepted(tmp_path, monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    assert train(tmp_path) == 2
