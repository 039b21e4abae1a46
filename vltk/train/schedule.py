"""How long a run lasts, and its learning rate along the way."""

from dataclasses import dataclass

from vltk.systems.presets import Preset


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
