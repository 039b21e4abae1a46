"""Models that a release trained are found complete, resume, and score as they did.

`format-1-models.tar.xz` was written by commit 52f095d. From 20 shapes and their regions, it trained each
system with `OPTIONS` into `finished/` and scored it. It then ran the same into the workspace, up to step 3.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.stages.test_pretrain import metrics
from vltk.stages.evaluate import evaluate
from vltk.stages.pretrain import pretrain
from vltk.stages.verify import verify

OPTIONS = {"size": "tiny", "steps": 6, "batch_size": 8, "precision": "fp32"}
PIXELS = {"layers": 1, "image_size": 8, "patch_size": 4}
SETTINGS = {
    "lxmert": {
        "width": 4,
        "text_layers": 1,
        "cross_layers": 1,
        "region_feature_weight": 0,
        "contrastive_weight": 1,
    },
    "unified-vlp": {"width": 4, "layers": 1, "fc7_width": 4},
    "vilt": {"width": 4, **PIXELS},
    "clip": {"width": 16, "text_width": 4, "text_layers": 1, **PIXELS},
}

pytestmark = pytest.mark.parametrize("arch", SETTINGS)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.setenv("VLTK_HOME", str(tmp_path / "vltk-out"))
    return tmp_path / "vltk-out"


@pytest.fixture
def finished(arch, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-1-models.tar.xz"), tmp_path, filter="data")
    return tmp_path / "finished" / arch


def train(arch, workspace, **options):
    [features] = workspace.glob("shapes-region-????????")
    return pretrain(features, arch=arch, settings=SETTINGS[arch], device="cpu", **OPTIONS, **options)


def test_a_finished_model_is_complete_and_scores_the_same(arch, finished, workspace, tmp_path, capsys):
    [scores] = workspace.glob(f"{arch}-scores-*")
    assert train(arch, workspace, output=finished) == finished and verify(finished) == []
    assert evaluate(finished, precision="fp32") == scores
    assert capsys.readouterr().err.count("is already complete") == 2
    again = evaluate(finished, precision="fp32", device="cpu", output=tmp_path / "again")
    then, now = (json.loads((folder / "scores.json").read_text()) for folder in (scores, again))
    assert now["scores"] == pytest.approx(then["scores"], rel=1e-4)
    assert {name: now["protocol"][name] for name in then["protocol"]} == then["protocol"]


def test_an_interrupted_run_ends_as_it_would_have(arch, finished, workspace, capsys):
    [begun] = workspace.glob(f"shapes-*{arch}-tiny-*")
    assert train(arch, workspace) == begun and verify(begun) == []
    assert "continuing after step 3" in capsys.readouterr().err
    for name in ("loss", "gradient_norm"):
        assert metrics(begun)[name] == pytest.approx(metrics(finished)[name], rel=1e-4)
    weights = (load_file(folder / "model.safetensors") for folder in (begun, finished))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
