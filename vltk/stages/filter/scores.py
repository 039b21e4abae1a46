"""A model's score for each caption with its own image."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from vltk.batches.visuals import VisualSource
from vltk.devices import PRECISIONS
from vltk.errors import UsageError, VltkError
from vltk.nn.layers import set_precision
from vltk.progress import ProgressBar, say
from vltk.stages.evaluate.source import source_for
from vltk.stages.filter.notes import Notes
from vltk.stages.filter.rules import Verdicts, captions_of
from vltk.stages.hardware import Hardware, forward_flops
from vltk.stages.model_inputs import visual_source
from vltk.store.artifact import Artifact
from vltk.store.names import CONFIG, LAST_WEIGHTS, TOKENIZER
from vltk.store.parquet import read_parquet, write_parquet
from vltk.store.shards import Shard
from vltk.systems.system import System
from vltk.train.saved import Config, load_model

PAIRS_AT_ONCE = {"cpu": 128, "mps": 256, "cuda": 1024}


@dataclass(frozen=True)
class Scorer:
    system: System
    visuals: VisualSource
    hardware: Hardware

    @classmethod
    def prepare(
        cls,
        trained: Artifact,
        dataset: Artifact,
        dry_run: bool,
        device: str | None,
        precision: str | None,
        workers: int | None,
    ) -> Self | None:
        """None if a dry run stopped short of extracting the features that the model reads."""
        for name in (CONFIG, TOKENIZER, LAST_WEIGHTS):
            trained.file(name)
        config, system = Config.read(trained.path), load_model(trained.path)
        if not system.ranks_by:
            raise UsageError(f"This {config.arch} model has no score for a pair: give --model one that has.")
        if config.extractor and config.extractor["options"].get("features") == "imported":
            raise UsageError("This model reads imported features, which vltk cannot extract: use another.")
        if not (source := source_for(trained, config, dataset.path, dry_run, workers=workers, device=device)):
            say("filter: the time to score can be estimated once those features exist.")
            return None
        hardware = Hardware.claim(device, precision, workers)
        set_precision(system.to(hardware.device), PRECISIONS[hardware.precision])
        return cls(system, visual_source([source], system, hardware.cores), hardware)

    def seconds(self, verdicts: dict[Shard, Verdicts]) -> float:
        flops = forward_flops(self.system, lambda: self._pair_scores(["a caption " * 6], np.zeros(1, int)))
        return self.hardware.seconds(self.system, flops * _live_count(verdicts))

    def score(self, verdicts: dict[Shard, Verdicts], notes: Notes) -> None:
        """Give the verdicts their `scores`. A caption whose image gave no features has none."""
        waiting = {
            shard: each for shard, each in verdicts.items() if not notes.path("scores", shard).exists()
        }
        with ProgressBar("scoring", _live_count(waiting), "captions") as bar:
            for shard, each in waiting.items():
                scores = np.full(len(each.owners), np.nan, np.float32)
                for places, found in self._batches(shard, each):
                    scores[places] = found
                    bar.advance(len(places))
                write_parquet(pa.table({"score": scores}), notes.path("scores", shard))
        for shard, each in verdicts.items():
            each.scores = read_parquet(notes.path("scores", shard))["score"].to_numpy().astype(float)

    def _batches(self, shard: Shard, verdicts: Verdicts) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        numbers = pc.index_in(verdicts.keys, self.visuals.samples.columns["key"]).fill_null(-1).to_numpy()
        samples = np.append(numbers, -1)[verdicts.owners]  # [captions]
        texts = captions_of(shard)["caption"].fill_null("")
        wanted = np.flatnonzero(verdicts.live_captions & (samples >= 0))
        wanted = wanted[samples[wanted].argsort(kind="stable")]  # an image is encoded once for its captions
        at_once = PAIRS_AT_ONCE[self.hardware.device.type]
        for start in range(0, len(wanted), at_once):
            places = wanted[start : start + at_once]
            yield places, self._pair_scores(texts.take(places).to_pylist(), samples[places])

    @torch.no_grad()
    def _pair_scores(self, texts: list[str], samples: np.ndarray) -> np.ndarray:
        system, device = self.system, self.hardware.device
        distinct, owners = np.unique(samples, return_inverse=True)
        images = system.encode_images(self.visuals.load(distinct, device))
        encoded = system.encode_text(system.tokenizer.encode(texts, system.preset.max_tokens).to(device))
        scores = system.pair_scores(encoded, images.select(owners)).float().cpu().numpy()
        if not np.isfinite(scores).all():
            raise VltkError("The model gives scores that are not finite: try --precision fp32.")
        return scores


def _live_count(verdicts: dict[Shard, Verdicts]) -> int:
    return sum(int(each.live_captions.sum()) for each in verdicts.values())
