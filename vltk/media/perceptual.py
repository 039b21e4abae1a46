"""Perceptual hashes, and finding those that are alike among millions without comparing every pair."""

import math
from collections.abc import Iterator
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np
from PIL import Image

from vltk.media.images import decode_image

BITS = 64
DECODED_SIDE, SIDE, FREQUENCIES = 128, 32, 8
COLOUR_GRID, COLOUR_TOLERANCE = 4, 20
COLOUR_BYTES = 3 * COLOUR_GRID**2
WHITE, LEAST_INK = 235, 0.02  # JPEG's ringing darkens a band a little, and a few of its pixels more
LEAST_CONTRAST = 1.0  # in grey levels; below it the bits would be noise
COSINES = np.cos(np.outer(np.arange(FREQUENCIES), np.arange(SIDE) + 0.5) * np.pi / SIDE)  # [8, 32]
SORT_COST = 4  # of putting a hash in its bucket, in comparisons of a pair


class Look(NamedTuple):
    # Which of the 8 x 8 lowest frequencies lie above their median. None for a blank picture.
    phash: int | None
    colours: bytes  # RGB means on a 4 x 4 grid. The hash cannot tell a red shoe on white from a blue one


def look_of(data: bytes) -> Look:
    """White bands on two opposite sides do not count, since img2dataset pads to a square by default."""
    image = Image.fromarray(decode_image(data, DECODED_SIDE))
    small = image.resize((SIDE, SIDE), Image.Resampling.BOX, _within_bands(np.asarray(image.convert("L"))))
    grey, colours = np.asarray(small.convert("L"), float), small.reduce(SIDE // COLOUR_GRID).tobytes()
    if grey.std() < LEAST_CONTRAST:
        return Look(None, colours)
    low = (COSINES @ grey @ COSINES.T).ravel()
    return Look(int.from_bytes(np.packbits(low > np.sort(low)[BITS // 2 - 1]).tobytes()), colours)


def have_like_colours(one: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Of `Look.colours` as uint8: [48], and [others, 48]."""
    return np.abs(others.astype(np.int16) - one).max(1) <= COLOUR_TOLERANCE


def _within_bands(grey: np.ndarray) -> tuple[int, int, int, int]:
    """Left, top, right and bottom."""
    is_ink = grey < WHITE
    limits = []
    for axis in (0, 1):
        lines = np.flatnonzero(is_ink.mean(axis) > LEAST_INK)
        length = grey.shape[1 - axis]
        band = min(int(lines[0]), length - 1 - int(lines[-1])) if len(lines) else 0
        limits.append((band, length - band))
    (left, right), (top, bottom) = limits
    return left, top, right, bottom


def near_pairs(hashes: np.ndarray, distance: int) -> np.ndarray:
    """[pairs, 2], the places of every two of these distinct uint64 hashes that differ in few enough bits.

    Cut into blocks, two such hashes differ in at most `distance` blocks, and agree in all the others.
    So sorting by each choice of those others brings every pair together in some run of equal keys.
    """
    count, found = len(hashes), [np.empty(0, np.int64)]
    place_bits = np.uint64(count.bit_length())
    places = np.arange(count, dtype=np.uint64)
    for mask in _masks(count, distance):
        # The key, scrambled, goes above the place, since sorting values is several times faster than argsort.
        packed = (hashes & np.uint64(mask)) * np.uint64(
            0x9E3779B97F4A7C15
        ) >> place_bits << place_bits | places
        packed.sort()
        keys = packed >> place_bits
        order = (packed ^ (keys << place_bits)).view(np.int64)
        ordered, gap = hashes[order], 1
        firsts = np.flatnonzero(keys[1:] == keys[:-1])
        while len(firsts):
            near = firsts[np.bitwise_count(ordered[firsts] ^ ordered[firsts + gap]) <= distance]
            found.append(order[near] * count + order[near + gap])
            firsts = firsts[:-1][firsts[1:] == firsts[:-1] + 1]  # those whose run is longer still
            gap += 1
        found = [np.unique(np.concatenate(found))]
    return np.stack(np.divmod(np.concatenate(found), max(count, 1)), 1)


def _masks(count: int, distance: int) -> Iterator[int]:
    """More blocks mean more sorts but shorter runs."""

    def cost(blocks: int) -> float:
        return math.comb(blocks, distance) * (SORT_COST + count / 2 ** (BITS * (1 - distance / blocks)))

    blocks = min(range(distance + 1, 2 * distance + 2), key=cost)
    edges = [BITS * n // blocks for n in range(blocks + 1)]
    return map(sum, combinations([2**stop - 2**start for start, stop in pairwise(edges)], blocks - distance))
