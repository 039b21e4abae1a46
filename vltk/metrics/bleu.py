"""Corpus BLEU (Papineni et al., 2002), in COCO's form and in that of machine translation."""

import re
from functools import partial

import numpy as np

from vltk.metrics.measures import Measure
from vltk.metrics.ngrams import HALF, LOW, ORDERS, References, Shared

ENTITIES = {"&quot;": '"', "&amp;": "&", "&lt;": "<", "&gt;": ">"}
SPLITS_13A = [  # NIST's mteval-v13a, in order
    (re.compile(r"""([!"#$%&()*+/:;<=>?@\[\\\]^_`{|}~])"""), r" \1 "),
    (re.compile(r"([^0-9])([.,])"), r"\1 \2 "),
    (re.compile(r"([.,])([^0-9])"), r" \1 \2"),
    (re.compile(r"([0-9])-"), r"\1 - "),
]


def words_13a(text: str) -> list[str]:
    text = text.replace("<skipped>", "").replace("-\n", "")
    for entity, character in ENTITIES.items():
        text = text.replace(entity, character)
    text = f" {text} "
    for pattern, spaced in SPLITS_13A:
        text = pattern.sub(spaced, text)
    return text.split()


def statistics(references: References, shared: list[Shared], lengths: np.ndarray) -> np.ndarray:
    """For one candidate to each image: 4 clipped matches, 4 n-gram counts, the closest reference's length."""
    matches = [
        np.bincount(
            order.own.sentences,
            np.minimum(order.own.counts, np.maximum.reduceat(order.counts, order.starts)),
            len(lengths),
        )
        for order in shared
    ]
    gaps = abs(references.lengths - np.repeat(lengths, references.sizes))
    closest = np.minimum.reduceat(gaps << HALF | references.lengths, references.firsts) & LOW
    return np.stack([*matches, *((lengths - order).clip(0) for order in range(ORDERS)), closest], axis=1)


def coco_bleu(counts: np.ndarray, orders: int) -> Measure:
    """COCO's scorer adds these tiny amounts, and smooths in no other way."""

    def combine(sums: np.ndarray) -> np.ndarray:
        return _bleu(sums, (sums[:, :orders] + 1e-15) / (sums[:, ORDERS:][:, :orders] + 1e-9))

    return Measure(counts, combine)


def corpus_bleu(counts: np.ndarray, smooth: bool) -> Measure:
    """With `smooth`, the orders without a match are given a half, a quarter and so on, as in sacreBLEU."""
    return Measure(counts, partial(_corpus_bleu, smooth=smooth))


def _corpus_bleu(sums: np.ndarray, smooth: bool) -> np.ndarray:
    matches, totals = sums[:, :ORDERS], sums[:, ORDERS : 2 * ORDERS]
    if smooth:
        matches = np.where((matches == 0) & (matches[:, :1] > 0), 0.5 ** np.cumsum(matches == 0, 1), matches)
    return _bleu(sums, np.where(totals > 0, matches / totals, 0))


def _bleu(sums: np.ndarray, precisions: np.ndarray) -> np.ndarray:
    brevity = np.exp(np.minimum(0, 1 - sums[:, -1] / sums[:, ORDERS].clip(1e-15)))
    return 100 * brevity * precisions.prod(1) ** (1 / precisions.shape[1])
