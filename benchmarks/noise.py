"""How often `vltk compare` calls a difference real, in simulated comparisons where the truth is known.

    python benchmarks/noise.py [--trials 1000]

A run answers five questions about each of 200 images. Its chance on one depends on the image's difficulty,
on how well its variant suits that image, and on the run's luck. A gain adds to the first variant's chances.
Beside vltk's test is the usual one, a paired bootstrap of the examples that takes no account of the seeds.
"""

import argparse
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from vltk.metrics.differences import LEVEL, Runs, difference, holm
from vltk.metrics.measures import RESAMPLES

IMAGES, QUESTIONS = 200, 5


@dataclass(frozen=True)
class World:
    """Standard deviations, in points of accuracy."""

    luck: tuple[float, float]  # of a run of the first variant, and of any other
    suit: float
    shared_luck: float = 0  # of a seed, whatever the variant


WORLDS = {
    "Seeds matter little": World((0.3, 0.3), 10),
    "Seeds matter much": World((3, 3), 5),
    "One variant is unsteady": World((4, 0.3), 5),
    "A seed's luck is shared": World((0.5, 0.5), 5, shared_luck=4),
}


def share_found(world, seeds, trials, gain=0, variants=2, uses_seeds=True):
    """The percentage of comparisons that find any difference. `seeds` may be a number for each variant."""
    random, counts = np.random.default_rng(0), np.broadcast_to(seeds, variants)
    weights = random.multinomial(IMAGES, np.full(IMAGES, 1 / IMAGES), RESAMPLES).T / IMAGES
    found = 0
    for _ in range(trials):
        difficulty = random.normal(50, 12, IMAGES)
        shared, runs = random.normal(0, world.shared_luck, counts.max()), []
        for variant, count in enumerate(counts):
            luck = shared[:count] + random.normal(0, world.luck[variant > 0], count) + gain * (variant == 0)
            chances = difficulty + random.normal(0, world.suit, IMAGES) + luck[:, None]
            scores = 100 * random.binomial(QUESTIONS, chances.clip(0, 100) / 100) / QUESTIONS
            scores = scores if uses_seeds else scores.mean(0, keepdims=True)  # [runs, images]
            runs.append(Runs(range(len(scores)), scores.mean(1), scores @ weights, IMAGES))
        found += min(holm([difference(*pair).p for pair in combinations(runs, 2)])) < LEVEL
    return 100 * found / trials


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=1000)
    trials = parser.parse_args().trials
    columns = {
        "2 seeds": {"seeds": 2},
        "3 seeds": {"seeds": 3},
        "5 seeds": {"seeds": 5},
        "2 against 5": {"seeds": (2, 5)},
        "3 seeds, any of 6 pairs": {"seeds": 3, "variants": 4},
        "3 seeds, examples alone": {"seeds": 3, "uses_seeds": False},
    }
    gains = {f"{gain} points, {n} seeds": {"seeds": n, "gain": gain} for gain in (5, 10) for n in (2, 3, 5)}
    for title, table in (("False findings, %", columns), ("True gains found, %", gains)):
        print(f"\n| {title} | {' | '.join(table)} |\n{'|---' * (1 + len(table))}|")
        for name, world in WORLDS.items():
            cells = (f"{share_found(world, trials=trials, **own):.1f}" for own in table.values())
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
