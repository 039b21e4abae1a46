"""How long a run lasts, and its learning rate and objectives along the way."""

from collections.abc import Iterable
from dataclasses import dataclass

from vltk.batches.loader import Batch
from vltk.errors import UsageError, unknown
from vltk.progress import say
from vltk.systems.presets import Preset
from vltk.systems.system import System

# How the names begin of the objectives that a batch of each modality can teach.
TAUGHT_BY = {
    "pairs": ("",),
    "texts": ("mlm", "next_word", "prefix_lm"),
    "images": ("region_", "next_code", "frame_", "tag_set"),
}


@dataclass(frozen=True)
class Budget:
    """A number of steps, or else of seconds."""

    steps: int | None = None
    seconds: float = 0

    def spent(self, steps: float, seconds: float) -> float:
        """The share that is gone. The run ends at 1."""
        return steps / self.steps if self.steps else seconds / self.seconds


def learning_rate(preset: Preset, spent: float) -> float:
    """Linear warm-up, then linear decay to 0."""
    rising = spent / preset.warmup if preset.warmup else 1
    return preset.learning_rate * max(min(rising, (1 - spent) / (1 - preset.warmup)), 0)


def objectives_for(model: System, batch: Batch, spent: float) -> frozenset[str]:
    names = _possible(model, batch.modality, spent)
    if model.preset.one_objective:
        names = model.draw_objectives(names, batch.draws.uniform("objective")[0])
    return frozenset(names)


def check_objectives(model: System, modalities: Iterable[str]) -> None:
    if not model.objectives:
        raise UsageError(
            "The data has no targets for the losses that have a weight: raise another with --set."
        )
    weighted = list(model.preset.loss_weights)
    idle = [name for name in weighted if model.weight(name) and name not in model.objectives]
    for name in model.preset.objective_starts.keys() - {*model.objectives, *idle}:
        raise unknown("objective in starts", name, model.objectives)
    if idle:
        say(f"pretrain: losses that are left out, since they have no targets: {', '.join(idle)}.")
    for name in model.preset.odds.keys() - weighted:
        raise unknown("objective in objective_odds", name, weighted)
    for modality in modalities:
        if not _possible(model, modality, spent=1):
            raise UsageError(
                f"None of this model's objectives ({', '.join(model.objectives)}) learns from {modality} "
                "alone: leave that input out."
            )
        if not _possible(model, modality, spent=0):
            raise UsageError(f"No objective for {modality} begins with the run: leave one out of starts.")


def _possible(model: System, modality: str, spent: float) -> list[str]:
    starts = model.preset.objective_starts
    return [
        name
        for name in model.objectives
        if name.startswith(TAUGHT_BY[modality]) and starts.get(name, 0) <= spent
    ]
