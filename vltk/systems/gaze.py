"""Where a system's words look: its own attention weights, traced back to the words and the regions."""

from dataclasses import dataclass

import numpy as np
import torch

from vltk.batches.streams import ORIGIN, Layout, Stream
from vltk.batches.visuals import Visual
from vltk.nn.attention import Attended, recording_attention
from vltk.systems.system import System

WORD, REGION = 1, -1  # as ORIGIN, the words count up from the one, and the regions down from the other


@dataclass(frozen=True)
class Gaze:
    weights: np.ndarray  # [tokens, regions]: the mean over the heads of all the layers in which they meet
    layers: int
    is_reversed: bool  # no word attends to a region, so these are the weights of the regions on the words


@torch.no_grad()
def gaze_of(system: System, text: Stream, visual: Visual) -> Gaze | None:
    """For one text and one image, whose regions are its `region_boxes`. None if no attention joins them."""
    if not system.fuses:
        return None
    words, regions = len(text.values), len(system.region_boxes(visual).values)
    texts, images = traced(system.encode_text(text), system.encode_images(visual), words, regions)
    with recording_attention() as recorded:  # a layer does no work for rows that nobody asks for
        system.fuse(texts, images, np.arange(words), images.layout.tails(np.array([regions])))
    for asking, answering, shape in ((WORD, REGION, (words, regions)), (REGION, WORD, (regions, words))):
        found = [between for one in recorded if (between := _between(one, asking, answering, shape)).any()]
        if found:
            mean = np.mean(found, 0)
            return Gaze(mean if asking == WORD else mean.T, len(found), asking == REGION)
    return None


def traced(texts: Stream, images: Stream, words: int, regions: int) -> tuple[Stream, Stream]:
    """An encoded text begins with its words, and an encoded image ends with its regions."""
    of_texts = np.pad(WORD * (1 + np.arange(words)), (0, len(texts.values) - words))
    of_images = np.pad(REGION * (1 + np.arange(regions)), (len(images.values) - regions, 0))
    return texts.with_marks(**{ORIGIN: of_texts}), images.with_marks(**{ORIGIN: of_images})


def _between(attended: Attended, asking: int, answering: int, shape: tuple[int, int]) -> np.ndarray:
    (queries, rows), (keys, columns) = _of_side(attended.queries, asking), _of_side(attended.keys, answering)
    found = np.zeros(shape)
    np.add.at(found, np.ix_(rows, columns), attended.weights[0].mean(0).numpy()[np.ix_(queries, keys)])
    return found


def _of_side(layout: Layout, side: int) -> tuple[np.ndarray, np.ndarray]:
    """The places of the words or of the regions, and their numbers."""
    numbers = side * layout.marks.get(ORIGIN, np.zeros(0, np.int64)) - 1
    return np.flatnonzero(numbers >= 0), numbers[numbers >= 0]
