"""Text to image, for the systems that paint. Their pictures are judged in `stages.evaluate.pictures`."""

from dataclasses import dataclass, replace
from typing import ClassVar

import pyarrow as pa

from vltk.metrics.measures import Scored, estimate, mean
from vltk.metrics.scales import BITS
from vltk.nn.decoding.search import Strategy
from vltk.objectives.losses import Loss
from vltk.systems.painting.base import Painter
from vltk.systems.presets import off
from vltk.systems.system import System
from vltk.tasks.negatives import as_pairs
from vltk.tasks.task import Row, Settings, Task, TaskBatch

INCEPTION = "inception"


@dataclass(frozen=True)
class GenerationSettings(Settings):
    max_tokens: int = 512  # or as many as in pretraining
    network: str = INCEPTION  # which judges the pictures, or else a timm model's name or folder
    temperature: float = 1.0
    top_k: int = 0  # 0 is all the codes
    top_p: float = 1.0
    guidance: float = off(0.0)  # 0 is the model's own
    seed: int = 0

    when_scoring: ClassVar[tuple[str, ...]] = ("network", "temperature", "top_k", "top_p", "guidance", "seed")

    def __post_init__(self) -> None:
        self.strategy()

    def strategy(self) -> Strategy:
        return Strategy(temperature=self.temperature, top_k=self.top_k or None, top_p=self.top_p)


class Generation(Task):
    """It has no weights of its own, and fine-tunes with the losses of pretraining."""

    table, inputs, targets = "captions", ("caption",), ()
    defaults = GenerationSettings()
    has_zero_shot = True
    settings: GenerationSettings
    system: Painter

    @classmethod
    def obstacle(cls, system: System, zero_shot: bool) -> str | None:
        return None if isinstance(system, Painter) else "it does not paint, as dall-e, cogview and cm3 do"

    def guidance(self, asked: float | None = None) -> float:
        """Unless one is asked for, it is this task's, or else the system's."""
        return self.system.preset.guidance_for((self.settings.guidance or None) if asked is None else asked)

    def forward(self, batch: TaskBatch) -> dict[str, Loss]:
        system, text = self.system, self.tokens([row["caption"] for row in batch.all_rows])
        losses = Painter.forward(system, as_pairs(batch, text))
        return {name: one.weighted(system.weight(name)) for name, one in losses.items()}

    def predict(self, batch: TaskBatch) -> list[Row]:
        bits = self.system.code_bits(self.tokens(batch["caption"]), batch.visual)
        return [{BITS: one} for one in bits.tolist()]

    def score(self, rows: pa.Table, predictions: pa.Table, intervals: bool = True) -> Scored:
        bits = mean(predictions[BITS].to_numpy(), scale=1)
        return replace(
            estimate({BITS: bits}, {}, rows["image"].to_pylist(), intervals=intervals), protocol={}
        )


TASK = Generation
