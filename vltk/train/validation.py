"""The pretraining objectives on held-out examples."""

import math
from collections.abc import Callable

import torch

from vltk.batches.loader import Loader
from vltk.objectives.losses import Loss
from vltk.systems.system import System
from vltk.train.history import Row
from vltk.train.run import SCORE

Validation = Callable[[], Row]  # the held-out figures, with a `loss` or a `score`, or else none

BATCH_SIZE = 64  # fixed, because negatives come from the batch
NEED_NEGATIVES = ("matching", "contrastive")


@torch.no_grad()
def held_out_losses(
    model: System, loader: Loader, on_progress: Callable[[int], None] = lambda count: None
) -> dict[str, Loss]:
    """Each loss that had any target, summed over all the loader's examples."""
    model.eval()
    sums: dict[str, Loss] = {}
    for batch in loader.held_out(BATCH_SIZE):
        for name, loss in model(batch).items():
            sums[name] = sums[name] + loss if name in sums else loss
        on_progress(len(batch.places))
    meaningless = NEED_NEGATIVES if len(loader.examples.images()) < 2 else ()
    return {name: loss for name, loss in sums.items() if loss.count and name not in meaningless}


def measures(losses: dict[str, Loss]) -> dict[str, tuple[float, float]]:
    """Perplexity and accuracies (0 to 100), each with the value that guessing would give."""
    found = {}
    if words := losses.get("mlm"):
        found["perplexity"] = math.exp(min(float(words.mean), 700)), words.count / words.guessed
    for name, loss in losses.items():
        if loss.guessed:
            found[f"{name}_accuracy"] = (
                100 * float(loss.correct) / loss.count,
                100 * loss.guessed / loss.count,
            )
    return found


def held_out_figures(model: System, loader: Loader) -> Row:
    if not (losses := held_out_losses(model, loader)):
        return {}  # so few examples that nothing was masked
    found = {name: value for name, (value, _) in measures(losses).items()}
    return (
        {"loss": float(model.total(losses))} | found | {name: float(one.mean) for name, one in losses.items()}
    )


def describe(step: int, figures: Row) -> str:
    """Of pretraining, the total loss and the measures. Of fine-tuning, each task's score."""
    is_shown = {name: name in ("loss", "perplexity") or name.endswith("_accuracy") for name in figures}
    names = [name for name in figures if (name != SCORE if SCORE in figures else is_shown[name])]
    return f"step {step:,}, held out: " + ", ".join(f"{name} {figures[name]:,.2f}" for name in names)
