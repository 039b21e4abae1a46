import numpy as np
import pytest
import timm
import torch

from vltk.batches.streams import Stream
from vltk.errors import UsageError
from vltk.nn.convolutions import IMAGENET, Convolutions
from vltk.nn.encoders import skipping_layers

RNG = np.random.default_rng(0)
PHOTOS = [RNG.integers(0, 256, (*size, 3), np.uint8) for size in [(64, 96), (96, 32), (64, 96)]]


def cut(photos, side=16):
    patches, cells = [], []
    for photo in photos:
        rows, columns = photo.shape[0] // side, photo.shape[1] // side
        patches.append(photo.reshape(rows, side, columns, -1).swapaxes(1, 2).reshape(rows * columns, -1))
        cells.append(
            np.dstack(np.meshgrid(np.linspace(0, 1, columns), np.linspace(0, 1, rows))).reshape(-1, 2)
        )
    return {"patches": Stream.pack(patches), "cells": Stream.pack(cells)}


@torch.no_grad()
def test_a_towers_cells_are_timms_map_of_each_whole_image():
    ours = Convolutions({"name": "timm", "architecture": "test_resnet", "arguments": {}})
    theirs = timm.create_model("test_resnet", num_classes=0).eval()
    theirs.load_state_dict(ours.network.state_dict())
    cells = ours(cut(PHOTOS), torch.float32)
    for number, photo in enumerate(PHOTOS):
        pixels = torch.tensor((photo / 255 - IMAGENET.mean) / IMAGENET.std).float().permute(2, 0, 1)
        expected = theirs.forward_features(pixels[None])[0].flatten(1).T
        torch.testing.assert_close(cells.select(np.array([number])).values, expected, atol=1e-4, rtol=0)
    assert ours.boxes(cut(PHOTOS)).values[4].tolist() == pytest.approx([1 / 3, 1 / 2, 2 / 3, 1])


@pytest.mark.parametrize("name", ["plain8", "test_efficientnet"])
def test_in_training_an_image_gives_the_same_cells_in_any_company(name):
    network = Convolutions(name, pooling=2).train()
    with skipping_layers():
        skipped = network(cut(PHOTOS), torch.float32)
    together, alone = (network(cut(photos), torch.float32) for photos in (PHOTOS, PHOTOS[2:]))
    torch.testing.assert_close(together.select(np.array([2])).values, alone.values, atol=1e-4, rtol=0)
    assert skipped.layout.lengths.tolist() == together.layout.lengths.tolist()
    network(cut(PHOTOS), torch.bfloat16).values.square().sum().backward()
    assert all(one.grad.any() and one.grad.dtype == torch.float32 for one in network.parameters())


def test_group_norm_leaves_resnet_50_its_published_size():
    with torch.device("meta"):
        assert sum(one.numel() for one in Convolutions("resnet50").parameters()) == 23_508_032


@pytest.mark.parametrize(("name", "message"), [("resnet5", "timm's architectures"), (None, "convolutional")])
def test_other_networks_are_refused(name, message):
    with pytest.raises(UsageError, match=message):
        Convolutions(name)
