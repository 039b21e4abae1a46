"""A caption against its foil: VALSE (Parcalabescu et al., 2022), SugarCrepe, and Winoground's two images."""

import numpy as np

from vltk.metrics.examples import Findings, Paired, score_name
from vltk.metrics.measures import Measure, columns, mean

THRESHOLD = 0.5


def foils(examples: Paired, probabilities: bool = False, text_only: bool = False) -> Findings:
    """A prediction scores the caption and the foil with the first image, then with the second, if any.

    With `text_only`, it ends with their scores without any image, on any scale.
    """
    images = [len(media or [None]) for media in examples["media"]]
    examples.require(
        (len(row) == 2 * (count + text_only) for row, count in zip(examples.predicted, images, strict=True)),
        f"score the caption and then the foil, with each of its images{' and with none' * text_only}",
    )
    is_pair, rows = np.array(images) == 2, [row[:-2] if text_only else row for row in examples.predicted]
    caption, foil, other_caption, other_foil = np.array([(row * 2)[:4] for row in rows]).T
    text = (caption > foil) & (other_foil > other_caption)
    image = (caption > other_caption) & (other_foil > foil)
    right = np.where(is_pair, text, caption > foil)
    measures = {"accuracy": mean(right)}
    if is_pair.any():
        measures |= {
            "text": mean(text, is_pair),
            "image": mean(image, is_pair),
            "group": mean(text & image, is_pair),
        }
    if text_only:
        measures["text_only_accuracy"] = mean([row[-2] > row[-1] for row in examples.predicted], ~is_pair)
    if probabilities:
        examples.require((0 <= min(row) <= max(row) <= 1 for row in rows), "be from 0 to 1")
        accepted, rejected = caption > THRESHOLD, foil <= THRESHOLD
        measures |= {
            "captions_accepted": mean(accepted),
            "foils_rejected": mean(rejected),
            "threshold_accuracy": mean((1.0 * accepted + rejected) / 2),
            "min_accepted_rejected": Measure(
                columns(accepted, rejected, 1), lambda sums: 100 * sums[:, :2].min(1) / sums[:, 2]
            ),
            "auroc": _auroc(caption, foil),
        }
    subsets = examples["subset"]
    if len(names := sorted(set(filter(None, subsets)))) > 1:
        measures |= {
            f"accuracy_{score_name(name)}": mean(right, [name == s for s in subsets]) for name in names
        }
    return measures, {"ties": "a tie is wrong"}


def _auroc(positive: np.ndarray, negative: np.ndarray) -> Measure:
    """The mean of each example's first-order share in it, as in DeLong's variance."""

    def share_below(values: np.ndarray, others: np.ndarray) -> np.ndarray:
        others = np.sort(others)
        return (others.searchsorted(values, "left") + others.searchsorted(values, "right")) / (
            2 * len(others)
        )

    beats, beaten = share_below(positive, negative), 1 - share_below(negative, positive)
    shares = mean(beats + beaten - beats.mean())
    return Measure(shares.counts, lambda sums: shares.combine(sums).clip(0, 100))
