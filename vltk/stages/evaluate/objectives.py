"""Scoring a model's own objectives, and zero-shot retrieval if it can rank."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch

from vltk.batches.draws import Draws
from vltk.batches.examples import HELD_OUT_SEED, Examples
from vltk.batches.loader import Loader
from vltk.batches.visuals import VisualSource
from vltk.errors import UsageError
from vltk.metrics.retrieval import TIE_RULE
from vltk.progress import ProgressBar, say
from vltk.stages.hardware import forward_flops
from vltk.systems.system import System
from vltk.tasks import PRETRAINING
from vltk.tasks.retrieval import PREDICTIONS_SCHEMA, Retrieval
from vltk.train.validation import held_out_losses, measures


class ObjectivesExam:
    def __init__(
        self,
        model: System,
        examples: Examples,
        visuals: VisualSource,
        device: torch.device,
        task: str,
        gallery: int | None,
    ) -> None:
        # These give no score, and an imported model may have been trained on other labels.
        model.idle |= {name for name in model.objectives if name.startswith("region_")}
        if not model.objectives:
            raise UsageError("This model has no head that gives a score: train one with `pretrain --init`.")
        self.examples, self._model, self._task = examples, model, task
        self._loader = Loader(
            examples, visuals, model.tokenizer, model.preset.max_tokens, model.data.answers, device
        )
        obstacle = _obstacle_to_retrieval(model, examples)
        if obstacle and task != PRETRAINING:
            raise UsageError(f"This model cannot do retrieval, since {obstacle}: leave out --task.")
        if obstacle:
            say(f"eval: there is no retrieval, since {obstacle}.")
        self._retrieval = None if obstacle else Retrieval(self._loader, gallery)

    def flops(self) -> float:
        model, one = self._model, self._loader.batch(np.zeros(1, int), Draws(HELD_OUT_SEED, 0))
        flops = 2 * len(self.examples) * forward_flops(model, lambda: model(one))
        if self._retrieval and model.fuses:
            with torch.no_grad():
                text, image = model.encode_text(one.text), model.encode_images(one.visual)
            flops += self._retrieval.pairs * forward_flops(model, lambda: model.similarity(text, image))
        return flops

    def run(self) -> tuple[dict[str, Any], pa.Table]:
        """The scores with their own part of the protocol, and the predictions."""
        found: dict[str, tuple[float, float]] = {}
        protocol: dict[str, Any] = {"scale": "0-100"}
        predictions = PREDICTIONS_SCHEMA.empty_table()
        if self._task == PRETRAINING:
            with ProgressBar("objectives", len(self.examples), "examples") as bar:
                found |= measures(held_out_losses(self._model, self._loader, bar.advance))
        if retrieval := self._retrieval:
            with ProgressBar("retrieval", retrieval.pairs, "pairs") as bar:
                recalls, predictions = retrieval.run(self._model, bar.advance)
            found |= recalls
            protocol |= {
                "images": retrieval.images,
                "captions": retrieval.captions,
                "gallery": retrieval.gallery,
            }
            protocol |= {"folds": len(retrieval.folds), "ranked_by": self._model.ranks_by, "ties": TIE_RULE}
        scores, chance = ({name: round(pair[side], 2) for name, pair in found.items()} for side in (0, 1))
        return {"task": self._task, "scores": scores, "protocol": protocol | {"chance": chance}}, predictions


def _obstacle_to_retrieval(model: System, examples: Examples) -> str | None:
    if not model.ranks_by:
        return "it has no score for a pair"
    return (
        "the split has fewer than two images with captions" if len(examples.captions().images()) < 2 else None
    )
