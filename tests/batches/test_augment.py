import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms.v2 import functional

from vltk.batches.augment import LOTS, Augmentation
from vltk.batches.visuals import resize

PIXELS = np.random.default_rng(0).integers(90, 160, (60, 80, 3), np.uint8)
lots = st.lists(st.floats(0, 1, exclude_max=True), min_size=LOTS, max_size=LOTS).map(np.array)


@given(lots)
def test_a_crop_lies_inside_the_image_and_keeps_its_share(lots):
    cropped = Augmentation(crop=0.4).frame(PIXELS, lots)
    assert abs(cropped.size / PIXELS.size - (1 - 0.4 * lots[0])) < 0.02


@given(lots)
def test_colours_change_as_torchvision_changes_them(lots):
    brightness, contrast, saturation = 1 + 0.3 * (2 * lots[5:] - 1)
    image = functional.adjust_saturation(torch.tensor(PIXELS).permute(2, 0, 1) / 255, saturation)
    image = functional.adjust_brightness(functional.adjust_contrast(image, contrast), brightness)
    expected = 255 * (image.flip(2) if lots[4] < 0.5 else image).permute(1, 2, 0).numpy()
    assert np.abs(Augmentation(flip=0.5, jitter=0.3).colour(PIXELS, lots) - expected).max() < 0.6


@given(st.integers(8, 120), st.integers(8, 120))
def test_resizing_equals_pillows(width, height):
    expected = np.asarray(Image.fromarray(PIXELS).resize((width, height), Image.Resampling.BICUBIC), int)
    assert np.abs(resize(PIXELS, width, height) - expected).max() <= 2
