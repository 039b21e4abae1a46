import random
import re

import numpy as np

from vltk.sources.scenes import COLOURS, KINDS, make_scene
from vltk.sources.shapes import SIDE, describe, draw

SCENES = [make_scene(str(number)) for number in range(100)]
MENTION = re.compile(
    rf"(small |large )?({'|'.join(COLOURS)}) ({'|'.join(KINDS)})"
    r"(?: (?:at|on|in) the (middle|(?:top|bottom)(?: left| right)?|left|right))?"
)
RELATIONS = {
    "to the left of": lambda a, b: a.x < b.x,
    "to the right of": lambda a, b: a.x > b.x,
    "above": lambda a, b: a.y < b.y,
    "below": lambda a, b: a.y > b.y,
}


def is_true(caption, scene):
    """Reads the caption back, knowing nothing of how it was worded."""
    mentions, by_colour = MENTION.findall(caption), {shape.colour: shape for shape in scene.shapes}
    if sorted((colour, kind) for _, colour, kind, _ in mentions) != sorted(
        (s.colour, s.kind) for s in scene.shapes
    ):
        return False
    for size, colour, _, place in mentions:
        shape = by_colour[colour]
        sides = {
            "top": shape.y < 1 / 3,
            "bottom": shape.y > 2 / 3,
            "left": shape.x < 1 / 3,
            "right": shape.x > 2 / 3,
        }
        if place and set(place.split()) != ({side for side in sides if sides[side]} or {"middle"}):
            return False
        if size and (size == "large ") != (shape.radius > 0.12):
            return False
    shapes = [by_colour[colour] for _, colour, _, _ in mentions]
    return all(holds(*shapes[:2]) for words, holds in RELATIONS.items() if words in caption)


def test_captions_are_true_varied_and_single_out_their_scene():
    alone = []
    for scene in SCENES:
        captions = describe(scene, random.Random(0))
        assert len(set(captions)) == 5
        assert all(is_true(caption, scene) for caption in captions)
        alone += [sum(is_true(caption, other) for other in SCENES) == 1 for caption in captions]
    assert np.mean(alone) > 0.95


def test_boxes_fit_the_drawn_shapes():
    for scene in SCENES[:30]:
        pixels = draw(scene).astype(int)
        for shape in scene.shapes:
            ys, xs = np.nonzero(np.abs(pixels - COLOURS[shape.colour]).max(axis=2) < 15)
            drawn = np.array([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])
            assert np.abs(drawn - np.array(shape.box) * SIDE).max() < 4
