import io

import numpy as np
import pytest
import torch
import webdataset
from PIL import Image

import vltk
from tests.stages.test_pretrain import photo_folder


def by_key(artifact):
    tars = [str(shard.tar_path) for shard in vltk.Artifact.open(artifact).shards]
    return {sample["__key__"]: sample for sample in webdataset.WebDataset(tars, shardshuffle=False)}


def test_items_hold_what_webdataset_finds_in_the_tars(shapes):
    photos, arrays = by_key(shapes.dataset), by_key(shapes.features)
    pixels, features = (vltk.ArtifactDataset(path, split="dev") for path in (shapes.dataset, shapes.features))
    assert len(list(pixels)) == len(features) == 12 * 5
    for picture, regions in zip(pixels, features, strict=True):
        (key,) = picture["media"]
        assert picture["caption"] == regions["caption"]
        assert picture["caption"].encode() in photos[key]["json"]
        expected = np.asarray(Image.open(io.BytesIO(photos[key]["jpg"])), int)
        assert np.abs(picture["image"].permute(1, 2, 0).numpy() - expected).mean() < 1
        for name in ("features", "boxes", "classes"):
            assert np.array_equal(regions[name], np.load(io.BytesIO(arrays[key][f"{name}.npy"])))


def test_torchs_loader_batches_it_in_spawned_workers(shapes):
    dataset = vltk.ArtifactDataset(shapes.features, split="val")
    (batch,) = torch.utils.data.DataLoader(dataset, 60, num_workers=1, multiprocessing_context="spawn")
    assert batch["features"].shape == (60, 6, 2048)
    assert batch["caption"] == [item["caption"] for item in dataset]


def test_a_tables_boxes_stand_beside_those_of_the_regions(shapes):
    item = vltk.ArtifactDataset(shapes.features, table="boxes")[-1]
    assert (item["boxes"].shape, len(item["example_boxes"])) == ((6, 4), len(item["labels"]))
    with pytest.raises(vltk.VltkError, match="Unknown table 'qa'"):
        vltk.ArtifactDataset(shapes.features, table="qa")


def test_photos_without_text_are_items_too(shapes, tmp_path):
    dataset = vltk.fetch(photo_folder(shapes, tmp_path / "photos", 4), workers=1)
    ids = vltk.ArtifactDataset(dataset, transform=lambda item: (item["id"], item["image"].dtype))
    assert sorted(ids) == [(f"{number}.jpg", torch.uint8) for number in range(4)]
