"""Scoring what a model paints for a split's captions against the split's real pictures."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from vltk.batches.draws import Draws
from vltk.errors import UsageError
from vltk.features.codebook import Codebook
from vltk.features.codes import square_crop
from vltk.features.pixels import fit
from vltk.features.realism import SPLITS, Inception, Network, TimmClassifier
from vltk.media.images import decode_image
from vltk.metrics.retrieval import blocks
from vltk.progress import ProgressBar
from vltk.stages.evaluate.task import TaskExam
from vltk.stages.hardware import Hardware
from vltk.store.artifact import Artifact
from vltk.store.samples import Samples
from vltk.tasks.generation import INCEPTION, Generation

REAL_AT_ONCE = 128
NETWORK_FLOPS = 12e9  # Inception's for a picture


@dataclass
class PicturesExam:
    """Adds to the task's own exam. Each caption gets one picture, and none is reranked."""

    exam: TaskExam
    trained: Artifact
    dataset: Artifact

    def __post_init__(self) -> None:
        self.examples, self.task = self.exam.examples, cast(Generation, self.exam.task)
        self.grouped_rows, self.group_scorer = self.exam.grouped_rows, self.exam.group_scorer
        self.size, self._keys = self.exam.size, pc.list_element(self.examples.table["media"], 0).unique()
        if self.size < SPLITS:
            raise UsageError(f"Judging pictures takes at least {SPLITS} images: raise --limit, or give more.")
        self.guidance = self.task.guidance()

    def seconds(self, hardware: Hardware) -> float:
        passes = 2 + (self.guidance != 1)
        flops = passes * self.exam.flops() + NETWORK_FLOPS * (len(self.examples) + self.size)
        return hardware.seconds(self.task.system, flops)

    def run(self) -> tuple[dict[str, Any], pa.Table]:
        name, device = self.task.settings.network, self.task.device
        network = Inception(device) if name == INCEPTION else TimmClassifier(name, device)
        codebook, (report, predictions) = Codebook.of(self.trained), self.exam.run()
        side = codebook.origin()["options"]["image_size"]
        with ProgressBar("pictures", len(self.examples) + self.size, "pictures") as bar:
            real = self._real_features(network, side, bar)
            codes, features, logits = self._painted(network, codebook, bar)
        scores = {name: round(score, 2) for name, score in network.scores(real, features, logits).items()}
        report["scores"] = scores | report["scores"]
        report["protocol"] |= {"real_pictures": len(real), "picture_size": side, "guidance": self.guidance}
        report["protocol"] |= {} if name == INCEPTION else {"other_network": name}
        return report, predictions.append_column("prediction", pa.array(list(codes.reshape(len(codes), -1))))

    def _real_features(self, network: Network, side: int, bar: ProgressBar) -> torch.Tensor:
        """Of the pictures as the autoencoder was given them, not as it gives them back."""
        stored, parts = Samples(self.dataset, ["jpg"]), []
        numbers = pc.index_in(self._keys, stored.columns["key"]).to_numpy()
        for block in blocks(len(numbers), REAL_AT_ONCE):
            pictures = [
                fit(decode_image(one["jpg"]), square_crop(side)) for one in stored.read(numbers[block])
            ]
            parts.append(network.describe(torch.stack(pictures).numpy())[0])
            bar.advance(len(pictures))
        return torch.cat(parts)

    def _painted(
        self, network: Network, codebook: Codebook, bar: ProgressBar
    ) -> tuple[np.ndarray, torch.Tensor, torch.Tensor]:
        task, captions, parts = self.task, self.examples.table["caption"].to_pylist(), []
        strategy, draws = task.settings.strategy(), Draws(task.settings.seed, 0)
        for block in blocks(len(captions), task.system.painted_at_once):
            places = np.arange(len(captions))[block]
            painted = task.system.paint(
                task.tokens(captions[block]), strategy, draws, places, guidance=self.guidance
            )
            parts.append((painted, *network.describe(codebook.decode(painted))))
            bar.advance(len(painted))
        codes, features, logits = zip(*parts, strict=True)
        return np.concatenate(codes), torch.cat(features), torch.cat(logits)
