"""The generate stage: pictures for a user's texts, in a folder with a contact sheet."""

import hashlib
import json
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from vltk.batches.draws import Draws
from vltk.batches.streams import Layout, Stream
from vltk.errors import UsageError
from vltk.features.codebook import Codebook
from vltk.metrics.retrieval import blocks
from vltk.nn.decoding.search import Strategy
from vltk.nn.packing import fixed_weights
from vltk.progress import ProgressBar, say
from vltk.stages.budget import announce
from vltk.stages.generate.sheet import LISTING, PAGE, SHEET, Painted, as_png, write_pictures
from vltk.stages.in_use import ModelInUse, require_texts
from vltk.stages.raw_media import Photo, RawMedia
from vltk.store import workspace
from vltk.store.artifact import PathLike
from vltk.store.files import atomic_folder, is_vacant
from vltk.store.output import stem
from vltk.store.paths import locate
from vltk.systems.painting.base import Painter
from vltk.tasks.generation import Generation
from vltk.tasks.ranker import finite

CANDIDATES_PER_PICTURE, MOST_CANDIDATES, MOST_PICTURES = 4, 4096, 50_000
LOWER_HALF = (0.5, 1.0)


def generate(
    model: PathLike,
    *,
    text: str | Sequence[str],
    count: int = 4,
    candidates: int | None = None,
    rerank: PathLike | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    guidance: float | None = None,
    seed: int = 0,
    image: PathLike | None = None,
    redraw: Sequence[float] | None = None,
    best: bool = False,
    average: bool = False,
    output: PathLike | None = None,
    dry_run: bool = False,
    **hardware: Any,
) -> Path:
    """Paint `count` pictures for each text, and return the folder that holds them and `pictures.json`.

    The keywords are the options of `vltk generate`.
    """
    texts, strategy = require_texts(text), Strategy(temperature=temperature, top_k=top_k, top_p=top_p)
    _check(texts, count, candidates, seed, image, redraw)
    photo = None if image is None else Photo.read(image)
    painter = ModelInUse.open(model, best=best, average=average, **hardware)
    if not isinstance(system := painter.system, Painter):
        raise UsageError(f"{painter.trained.path} does not paint: pretrain dall-e, cogview or cm3.")
    judge = None if rerank is None else ModelInUse.open(rerank, **hardware)
    if judge:
        _require_scores(judge)
    can_rank = bool(judge or system.ranks_by)
    candidates = candidates or min(count * CANDIDATES_PER_PICTURE**can_rank, MOST_CANDIDATES)
    if candidates > count and not can_rank:
        raise UsageError(
            "This model cannot rank its candidates: name one that can with --rerank, such as a clip."
        )
    cells = _band(redraw or LOWER_HALF, system.data.grid) if photo else range(system.cells)
    system.require_paintable(cells)
    guidance = cast(Generation, painter.task("generation")).guidance(guidance)

    options = {"model": painter.trained.fingerprint, "best": best, "average": average, "texts": texts}
    options |= {"count": count, "candidates": candidates, "rerank": judge and judge.trained.fingerprint}
    options |= asdict(strategy) | {"seed": seed, "precision": hardware.get("precision")}
    options |= {"image": photo and hashlib.sha256(photo.data).hexdigest(), "cells": [cells.start, cells.stop]}
    options |= {} if guidance == 1 else {"guidance": guidance}
    identity = hashlib.sha256(json.dumps(options).encode()).hexdigest()[:8]
    folder = (
        workspace.home() / f"{stem(painter.trained)}-pictures-{identity}"
        if output is None
        else locate(output)
    )
    if _is_complete(folder, identity):
        say(f"generate: {folder} is already complete.")
        return folder

    easel = Easel(
        painter, system, Codebook.of(painter.trained), strategy, guidance, Draws(seed, 0), cells, judge
    )
    easel.announce(texts, count, candidates, folder)
    if not dry_run:
        found = easel.best_pictures(texts, count, candidates, easel.codes_of(photo) if photo else None)
        kept = [] if is_vacant(folder) else [one.name for one in folder.iterdir()]  # and perhaps edited
        with atomic_folder(folder) as partial:
            write_pictures(partial, found, identity)
            for name in kept:
                (partial / name).unlink(missing_ok=True)
    return folder


@dataclass(frozen=True)
class Easel:
    painter: ModelInUse
    system: Painter
    codebook: Codebook
    strategy: Strategy
    guidance: float
    draws: Draws
    cells: range
    judge: ModelInUse | None

    def announce(self, texts: list[str], count: int, candidates: int, folder: Path) -> None:
        system, hardware, most = self.system, self.painter.hardware, self.system.preset.max_tokens
        if cut := (system.tokenizer.encode(texts, most + 1).layout.lengths > most).sum():
            say(f"generate: this model reads {most} tokens, so {cut:,} of the texts lose their ends.")
        passes = 2 + (self.guidance != 1)  # to paint, to rank, and with no text
        flops = 2 * passes * sum(map(torch.numel, system.stack.parameters())) * (most + system.cells)
        announce(
            f"generate: {len(texts) * count:,} pictures of {len(texts) * candidates:,} ({hardware})",
            folder,
            disk_bytes=len(texts) * count * 3 * self.codebook.origin()["options"]["image_size"] ** 2,
            seconds=hardware.seconds(system, len(texts) * candidates * flops),
        )

    def codes_of(self, photo: Photo) -> torch.Tensor:
        with RawMedia(self.painter.trained, self.system, self.painter.hardware).prepared([photo]) as (
            source,
            _,
        ):
            assert source
            return source.load(np.zeros(1, int), self.painter.hardware.device)["codes"].values[:, 0]

    def best_pictures(
        self, texts: list[str], count: int, candidates: int, known: torch.Tensor | None
    ) -> list[Painted]:
        found = []
        with ProgressBar("generate", len(texts) * candidates, "pictures") as bar:
            for block in blocks(len(texts), max(self.system.painted_at_once // candidates, 1)):
                each = [text for text in texts[block] for _ in range(candidates)]
                # A picture depends on its text and its number, not on the other texts.
                places = np.array([zlib.crc32(text.encode()) for text in each]) * MOST_CANDIDATES
                codes, scores = self._candidates(each, places + np.arange(len(each)) % candidates, known, bar)
                if self.judge:
                    scores = self._judged(self.judge, each, codes)
                for text, own in zip(texts[block], np.arange(len(each)).reshape(-1, candidates), strict=True):
                    kept = (
                        own[:count] if scores is None else own[(-scores[own]).argsort(kind="stable")[:count]]
                    )
                    marks = [None] * count if scores is None else scores[kept].tolist()
                    found.append(Painted(text, self.codebook.decode(codes[kept]), codes[kept], marks))
        return found

    def _candidates(
        self, texts: list[str], places: np.ndarray, known: torch.Tensor | None, bar: ProgressBar
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Their codes, and the model's own scores if it is to judge them."""
        system, device, codes, scores = self.system, self.painter.hardware.device, [], []
        with fixed_weights():
            for block in blocks(len(texts), system.painted_at_once):
                text = system.tokenizer.encode(texts[block], system.preset.max_tokens).to(device)
                codes.append(
                    system.paint(
                        text, self.strategy, self.draws, places[block], known, self.cells, self.guidance
                    )
                )
                if system.ranks_by and not self.judge:
                    layout = Layout(np.full(len(codes[-1]), system.cells))
                    visual = {"codes": Stream(torch.from_numpy(codes[-1]).view(-1, 1), layout).to(device)}
                    scores.append(
                        finite(system.pair_scores(text, system.encode_images(visual))).cpu().numpy()
                    )
                bar.advance(len(codes[-1]))
        return np.concatenate(codes), np.concatenate(scores) if scores else None

    @torch.no_grad()
    def _judged(self, judge: ModelInUse, texts: list[str], codes: np.ndarray) -> np.ndarray:
        parts = (
            self.codebook.decode(codes[block]) for block in blocks(len(codes), self.system.painted_at_once)
        )
        photos = (Photo("A candidate", as_png(picture)) for part in parts for picture in part)
        with RawMedia(judge.trained, judge.system, judge.hardware).prepared(photos) as (source, _):
            numbers = np.arange(len(texts))
            return judge.ranker(source).pairs(texts, numbers, np.stack([numbers, numbers], 1))


def _check(
    texts: list[str], count: int, candidates: int | None, seed: int, image: object, redraw: object
) -> None:
    for holds, message in (
        (texts, "There is nothing to paint: give --text."),
        (1 <= count <= MOST_CANDIDATES, f"--count must be from 1 to {MOST_CANDIDATES:,}."),
        (
            candidates is None or count <= candidates <= MOST_CANDIDATES,
            f"--candidates must be from the --count, {count}, to {MOST_CANDIDATES:,}.",
        ),
        (len(texts) * count <= MOST_PICTURES, f"That is over {MOST_PICTURES:,} pictures: ask for fewer."),
        (0 <= seed < 2**32, f"--seed must be from 0 to {2**32 - 1}, not {seed}."),
        (image is not None or redraw is None, "--redraw is a part of a picture: name that with --image."),
    ):
        if not holds:
            raise UsageError(message)


def _require_scores(judge: ModelInUse) -> None:
    try:
        judge.task("retrieval")
    except UsageError as error:
        raise UsageError(f"--rerank {judge.trained.path}: {error}") from None


def _band(shares: Sequence[float], grid: int) -> range:
    """The cells of the rows between two shares of the height."""
    if len(shares) != 2 or not 0 <= shares[0] < shares[1] <= 1:
        raise UsageError("--redraw takes a top and a bottom from 0 to 1, as in 0.5,1 for the lower half.")
    if not (cells := range(round(shares[0] * grid) * grid, round(shares[1] * grid) * grid)):
        raise UsageError(f"--redraw covers none of this model's {grid} rows of codes: widen it.")
    return cells


def _is_complete(folder: Path, identity: str) -> bool:
    if is_vacant(folder):
        return False
    with suppress(OSError, ValueError, KeyError, TypeError):
        if (listing := json.loads((folder / LISTING).read_bytes()))["request"] == identity:
            names = {SHEET, PAGE, *(one["file"] for one in listing["pictures"])}
            return names <= {one.name for one in folder.iterdir()}
    raise UsageError(f"{folder} holds something other than these pictures: choose a new folder for -o.")
