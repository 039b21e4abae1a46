"""Images for the extractors' tests."""

import numpy as np
import torch
from PIL import Image

CPU = torch.device("cpu")


def noise(height, width, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return np.array(Image.fromarray(coarse).resize((width, height), Image.Resampling.NEAREST))


def photos_in(test_data, count=2):
    paths = sorted((test_data / "coco-mini/val2017").glob("*.jpg"))
    return [np.array(Image.open(path).convert("RGB")) for path in paths[:count]]


def mean_cosine(one, other):
    return float(torch.cosine_similarity(torch.as_tensor(one), torch.as_tensor(other), dim=-1).mean())


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)
