"""A workspace of format 2 opens whole, and the calls that made it find it complete.

`format-2.tar.xz` was written by commit 797b890, with the calls in `make`.
"""

import json
import shutil
from pathlib import Path

import pytest

import vltk

NARROW = {"width": 4, "layers": 1, "region_feature_weight": 0}
TRAINING = {"steps": 4, "batch_size": 4, "precision": "fp32", "device": "cpu"}
BACKBONE = {"model": "timm/resnet18.a1_in1k", "image_size": 32, "precision": "fp32", "workers": 1}


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("format-2.tar.xz"), tmp_path, filter="data")
    monkeypatch.setenv("VLTK_HOME", str(tmp_path / "vltk-out"))
    return tmp_path / "vltk-out"


def make():
    shapes = vltk.fetch("shapes", limit=20, image_size=32)
    grid = vltk.extract(shapes, features="grid", grid="1x1", **BACKBONE)
    model = vltk.pretrain(grid, arch="uniter", size="tiny", settings=NARROW, **TRAINING)
    tuned = vltk.finetune(model, task="vqa", **TRAINING)
    scores = vltk.evaluate(tuned, precision="fp32")
    videos = vltk.fetch("shapes-video", limit=2)
    return {
        shapes,
        grid,
        model,
        tuned,
        scores,
        videos,
        vltk.extract(videos, features="frame", fps=0.2, **BACKBONE),
    }


def test_every_stage_finds_its_artifact_complete_and_changes_no_file(workspace):
    def contents():
        return {path: path.read_bytes() for path in workspace.glob("*/**/[!.]*") if path.is_file()}

    artifacts, before = set(workspace.glob("shapes*")), contents()
    assert make() == artifacts and contents() == before
    assert [fault for path in artifacts for fault in vltk.verify(path)] == []


def test_a_fine_tuned_model_scores_the_same(workspace, tmp_path):
    [tuned], [scores] = workspace.glob("*-vqa-????????"), workspace.glob("*-scores-*")
    again = vltk.evaluate(tuned, precision="fp32", output=tmp_path / "again")
    then, now = (json.loads((folder / "scores.json").read_bytes()) for folder in (scores, again))
    assert now["scores"] == then["scores"] and now["protocol"].items() >= then["protocol"].items()
