"""Artifacts that a release wrote open whole, and go on from where they were.

`format-1.tar.xz` was written by commit 52f095d, from generated pictures:

    vltk fetch photos --captions questions.jsonl
    vltk fetch shapes --limit 4 --image-size 32 | vltk extract --image-size 32 --regions 1 --precision fp32
"""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.servers import picture
from tests.stages.test_fetch import index, shard_files, table
from vltk.media.images import decode_image
from vltk.stages.extract import extract
from vltk.stages.fetch import fetch
from vltk.stages.inspect import inspect
from vltk.stages.verify import verify
from vltk.store.artifact import Artifact
from vltk.store.manifest import FORMAT_VERSION
from vltk.store.samples import Samples

EXTRACT = {"image_size": 32, "regions": 1, "precision": "fp32", "workers": 1}


@pytest.fixture
def released(tmp_path, workspace):
    """The folder's dataset, the shapes and their features."""
    shutil.unpack_archive(Path(__file__).with_name("format-1.tar.xz"), tmp_path, filter="data")
    [photos], [features] = workspace.glob("photos-*"), workspace.glob("shapes-region-*")
    [shapes] = workspace.glob("shapes-????????")
    return photos, shapes, features


def test_they_open_whole(released):
    photos, shapes, features = map(Artifact.open, released)
    for artifact in (photos, shapes, features):
        assert artifact.manifest.format_version == 1 and verify(artifact.path) == []
    assert inspect(photos.path)["tables"] == {"qa": {"train": 2, "val": 1}}
    assert len(shapes.table("captions")) == 20 and len(shapes.table("boxes")) == 4
    assert shapes.stored(["origins"])["origins"].null_count == 4 and features.inputs() == [shapes]
    pictures = Samples(shapes, ["jpg"]).read(np.arange(4))
    assert [decode_image(bytes(sample["jpg"])).shape for sample in pictures] == [(32, 32, 3)] * 4
    arrays = Samples(features, ["features.npy"]).read(np.arange(4))
    assert [np.load(io.BytesIO(sample["features.npy"])).shape for sample in arrays] == [(1, 2048)] * 4


def test_their_commands_find_them_complete_and_continue_them(released):
    _, shapes, features = released
    before = [shard_files(shapes), shard_files(features)]
    for limit in (4, 6):
        assert (
            fetch("shapes", limit=limit, image_size=32) == shapes and extract(shapes, **EXTRACT) == features
        )
        for path, files in zip((shapes, features), before, strict=True):
            artifact = Artifact.open(path)
            assert len(artifact.stored(["key"])) == len(artifact.index()) == limit and verify(path) == []
            assert shard_files(path).items() >= files.items()
            assert artifact.manifest.format_version == (1 if limit == 4 else FORMAT_VERSION)
    assert len(table(shapes, "captions")) == 30


def test_an_update_sees_no_change_in_old_rows_and_adds_to_a_table_that_has_gained_columns(released, tmp_path):
    (tmp_path / "photos" / "3.jpg").write_bytes(picture(3))
    with (tmp_path / "questions.jsonl").open("a") as file:
        print(json.dumps({"image": "3.jpg", "question": "Is it 3?", "answer": "no"}), file=file)
    path = fetch(tmp_path / "photos", captions=tmp_path / "questions.jsonl", update=True)
    assert path == released[0] and len(Artifact.open(path).shards[1].index()) == 1 and len(index(path)) == 4
    assert [(row["answers"], row["question_type"]) for row in table(path, "qa")] == [(["yes"], None)] * 3 + [
        (["no"], None)
    ]
