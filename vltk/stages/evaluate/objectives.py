"""Scoring a model's own objectives, and zero-shot retrieval if it can rank."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from vltk.batches.draws import Draws
from vltk.batches.examples import HELD_OUT_SEED, Examples
from vltk.batches.loader import Loader
from vltk.batches.visuals import VisualSource
from vltk.errors import UsageError
from vltk.metrics.recalls import RANKINGS, Outcomes, score_rankings
from vltk.nn.packing import fixed_weights
from vltk.progress import ProgressBar, say
from vltk.stages.evaluate.breakdown import GroupScorer
from vltk.stages.evaluate.retrieval import obstacle_in, ranking_seconds
from vltk.stages.hardware import Hardware, forward_flops
from vltk.systems.system import System
from vltk.tasks import PRETRAINING
from vltk.tasks.galleries import Galleries
from vltk.tasks.ranker import Ranker
from vltk.train.validation import held_out_losses, measures


class ObjectivesExam:
    def __init__(
        self,
        model: System,
        examples: Examples,
        visuals: VisualSource,
        device: torch.device,
        gallery: int | None,
    ) -> None:
        # These give no score, and an imported model may have been trained on other labels.
        model.idle |= {name for name in model.objectives if name.startswith("region_")}
        if not model.objectives:
            raise UsageError("This model has no head that gives a score: train one with `pretrain --init`.")
        examples = examples if model.preset.reads_questions else examples.without_questions()
        self.examples, self._model = examples, model
        self._loader = Loader(
            examples, visuals, model.tokenizer, model.preset.max_tokens, model.data.answers, device
        )
        self._captions = examples.captions()
        obstacle = obstacle_in(self._captions) if model.ranks_by else "it has no score for a pair"
        if obstacle:
            say(f"eval: there is no retrieval, since {obstacle}.")
        self._galleries = None if obstacle else Galleries(self._captions, "text", gallery)

    def seconds(self, hardware: Hardware) -> float:
        model, one = self._model, self._loader.batch(np.zeros(1, int), Draws(HELD_OUT_SEED, 0))
        flops = 2 * len(self.examples) * forward_flops(model, lambda: model(one))
        if self._galleries and model.fuses:
            with torch.no_grad():
                text, image = model.encode_text(one.text), model.encode_images(one.visual)
            flops += self._galleries.pairs() * forward_flops(model, lambda: model.similarity(text, image))
        ranking = self._galleries and ranking_seconds(model, self._captions, self._galleries.size, hardware)
        return hardware.seconds(model, flops) + (ranking or 0)

    def grouped_rows(self) -> pa.Table:
        """The objectives are scored by the batch, so only retrieval can be broken down."""
        if not self._galleries:
            raise UsageError("--by breaks down retrieval or a task, and this scores neither: see --task.")
        rows = self._references().select(["id", "split", "text", "media"])
        return rows.rename_columns(["id", "split", "caption", "media"])

    def group_scorer(self, report: Mapping[str, Any], predictions: pa.Table) -> GroupScorer:
        return Outcomes(self._references(), predictions).scored

    def _references(self) -> pa.Table:
        keys = self._loader.source.samples.columns["key"].take(self._captions["sample"])
        return self._captions.table.append_column("media", pa.array([[key] for key in keys.to_pylist()]))

    def run(self) -> tuple[dict[str, Any], pa.Table]:
        """The scores with their own part of the protocol, and the predictions."""
        with ProgressBar("objectives", len(self.examples), "examples") as bar, fixed_weights():
            found = measures(held_out_losses(self._model, self._loader, bar.advance))
        scores, chance = ({name: round(pair[side], 2) for name, pair in found.items()} for side in (0, 1))
        protocol: dict[str, Any] = {"scale": "0-100"}
        predictions = RANKINGS.empty_table()
        if self._galleries:
            ranker = Ranker.of(self._model, self._loader.source)
            with ProgressBar("retrieval", self._galleries.pairs(), "pairs") as bar:
                predictions, own = self._galleries.rank(ranker, bar.advance)
            recalls = score_rankings(self._references(), predictions)
            scores |= {name: round(score, 2) for name, score in recalls.scores.items()}
            chance |= own.pop("chance")
            protocol |= recalls.report(PRETRAINING)["protocol"] | own | {"examples": len(self.examples)}
        return {"task": PRETRAINING, "scores": scores, "protocol": protocol | {"chance": chance}}, predictions
