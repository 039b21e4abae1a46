"""Held-out pictures, lit where each word of their text attends."""

import io
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from vltk.batches.frames import spans_of
from vltk.batches.joined import input_of
from vltk.batches.mixture import dataset_of
from vltk.batches.streams import Stream
from vltk.batches.tokenizer import CONTINUES, Tokenizer
from vltk.reports.page import Block, Box, Card, Gallery, Note, Picture, Word
from vltk.stages.evaluate.source import own_choice
from vltk.stages.model_inputs import visual_source
from vltk.stages.report.album import FRAME_SIDE, Stored, picture_of
from vltk.stages.report.texts import SHORTEST_WORD, text_tables
from vltk.stages.training.history import TABLES
from vltk.store.artifact import Artifact
from vltk.systems.gaze import Gaze, gaze_of
from vltk.systems.system import System
from vltk.train.saved import WEIGHTS, Config, load_model, which_weights

SHOWN = 8
MOST_TOKENS = 40
MOST_LIT, DIMMEST = 40, 0.04  # regions for each word; of the weight of its heaviest
TILE_COLUMNS, MOST_TILES = 3, 9  # of a video's frames

NO_ATTENTION = "This system has no attention between words and regions"
REVERSED = "In this system no word attends to the picture, which comes after the text. This is the reverse. "
LEGEND = (
    "Choose a word. Each {region} is lit by the weight of {attention}, and the heaviest is outlined. "
    "Where they overlap, their light adds up. "
    "The weights are the model's own, averaged over a word's pieces and over the heads of the {layers} in "
    "which the two meet. They show where the model reads, and not why it answers. {examples}"
)


class Example(NamedTuple):
    key: str
    text: str


def where_words_look(trained: Artifact) -> Iterator[Block]:
    which = which_weights(trained, best=False, average=False)
    tasks = list(Config.read(trained.path).tasks)
    if not any(record.kind != "model" for record in trained.manifest.inputs):
        yield Note("This model has no data of its own to be shown with: fine-tune it, or report its scores.")
        return
    system = load_model(trained.path, WEIGHTS[which])
    if not system.fuses:
        yield Note(f"{NO_ATTENTION}: it encodes a text and a picture apart, and compares two vectors.")
        return
    choice = own_choice(trained, tasks[0] if tasks else None)
    source, held_out = input_of(trained, choice.get("scored_input", 0)), choice.get("val_split")
    dataset = dataset_of(source)
    own_tables = [table for uses in trained.manifest.details.get(TABLES, {}).values() for _, table in uses]
    if dataset.media == "text" or not (examples := _examples(dataset, source, held_out, own_tables)):
        yield Note("Its data has no example of one picture with a text.")
        return
    visuals = visual_source([source], system, cores=1)
    numbers = pc.index_in(pa.array([one.key for one in examples]), visuals.samples.columns["key"]).to_pylist()
    originals, cards = Stored.find(dataset, [one.key for one in examples]), []
    for example, number in zip(examples, numbers, strict=True):
        text = system.tokenizer.encode([example.text], min(system.preset.max_tokens, MOST_TOKENS))
        visual = visuals.load(np.array([number]))
        if not (gaze := gaze_of(system, text, visual)):
            yield Note(f"{NO_ATTENTION}: the picture reaches the words in another way.")
            return
        regions, original = system.region_boxes(visual), originals[example.key]
        picture, boxes, members = _stage(system, original, regions, is_fitted=source.kind == "dataset")
        words = _words(system.tokenizer, text.values.numpy(), gaze, gaze.weights @ members, boxes)
        cards.append(Card([picture], words=words, footer=example.key))
    assert gaze
    yield Note(_legend(gaze, dataset, held_out, is_fitted=source.kind == "dataset"))
    yield Gallery(cards, 250)


def _legend(gaze: Gaze, dataset: Artifact, held_out: str | None, is_fitted: bool) -> str:
    is_video = dataset.media == "video"
    legend = LEGEND.format(
        region="stretch of the video" if is_video else "region",
        attention="its own attention to that word" if gaze.is_reversed else "that word's attention to it",
        layers=f"{gaze.layers} layer{'s' * (gaze.layers > 1)}",
        examples=f"The examples are from {held_out}." if held_out else "Its training held no examples out.",
    )
    legend += " The pictures are as the model sees them." * (is_fitted and not is_video)
    return REVERSED * gaze.is_reversed + legend


def _examples(dataset: Artifact, source: Artifact, splits: str | None, tables: list[str]) -> list[Example]:
    """Of different pictures, all of which `source` has. A fine-tuned model gets its own task's texts."""
    random = np.random.default_rng(0)
    for name, column in text_tables(dataset.table_names(), tables):
        found: dict[str, str] = {}
        is_wanted = (pc.list_value_length(pc.field("media")) == 1) & (pc.utf8_length(pc.field(column)) > 0)
        is_wanted &= pc.field("split").isin(splits.split("+")) if splits else pc.scalar(True)
        for at in random.permutation(len(source.shards)):
            if len(found) >= SHOWN or name not in (shard := dataset.shards[at]).table_names():
                continue
            rows = dataset.table_in(shard, name, ["media", "split", column])
            if pa.types.is_string(rows[column].type) and (rows := rows.filter(is_wanted)):
                stored = set(source.stored_in(source.shards[at], ["key"])["key"].to_pylist())
                some = rows.take(random.permutation(len(rows))[:SHOWN]).to_pylist()
                found |= {row["media"][0]: row[column] for row in some if row["media"][0] in stored}
        if found:
            return [Example(*pair) for pair in found.items()][:SHOWN]
    return []


def _stage(
    system: System, original: Stored, regions: Stream, is_fitted: bool
) -> tuple[Picture, np.ndarray, np.ndarray]:
    """The picture, the [places, 4] on it that can be lit, and [regions, places]: which region is where."""
    if original.is_video:
        return _tiled(original, spans_of(regions.layout).mean(1))
    # The boxes of stored features are of the whole picture, and those of patches are of what was cut from it.
    if is_fitted:
        picture = picture_of(np.ascontiguousarray(system.fit_image(original.pixels(system.decoded_size))))
    else:
        [picture] = original.pictures()
    return picture, regions.values.float().numpy(), np.eye(len(regions.values))


def _tiled(video: Stored, times: np.ndarray) -> tuple[Picture, np.ndarray, np.ndarray]:
    """A tile for each run of frames, which shows the one in its middle."""
    distinct, frames = np.unique(times, return_inverse=True)
    length = -(-len(distinct) // MOST_TILES)  # a longer run would seem to draw more attention
    runs = np.split(np.arange(len(distinct)), range(length, len(distinct), length))
    middles = [float(distinct[run[len(run) // 2]]) for run in runs]
    shown = video.pictures(times=middles)
    columns = min(len(runs), TILE_COLUMNS)
    rows, (width, height) = -(-len(runs) // columns), (shown[0].width, shown[0].height)
    sheet = Image.new("RGB", (columns * width, rows * height), "grey")
    row, column = np.divmod(np.arange(len(runs)), columns)
    for at, frame in enumerate(shown):
        sheet.paste(Image.open(io.BytesIO(frame.jpeg)), (int(column[at]) * width, int(row[at]) * height))
    corners = np.stack([column, row, column + 1, row + 1], 1) / [columns, rows, columns, rows]
    stamps = [
        Box([x0, y1 - (y1 - y0) / 5, x1, y1], f"{time:.1f} s", "transparent", is_faint=True)
        for (x0, y0, x1, y1), time in zip(corners.tolist(), middles, strict=True)
    ]
    members = np.stack([np.isin(frames, run) for run in runs], 1)
    return picture_of(np.asarray(sheet), stamps, side=TILE_COLUMNS * FRAME_SIDE), corners, members


def _words(
    tokenizer: Tokenizer, tokens: np.ndarray, gaze: Gaze, weights: np.ndarray, boxes: np.ndarray
) -> list[Word]:
    """`weights` are [tokens, boxes]. The long word that looks hardest at one box starts chosen."""
    starts = np.flatnonzero(~tokenizer.continues(tokens))
    pieces = np.split(np.arange(len(tokens)), starts[1:])[1:-1]  # without the start and the end
    means = [weights[own].mean(0) for own in pieces]
    decoded = (tokenizer.backend.decode(tokens[own].tolist(), skip_special_tokens=False) for own in pieces)
    texts, words = [text.replace(f" {CONTINUES}", "").strip() for text in decoded], []
    peaks = [(len(text) >= SHORTEST_WORD, mean.max()) for text, mean in zip(texts, means, strict=True)]
    chosen = max(range(len(peaks)), key=peaks.__getitem__, default=0)
    for at, (text, mean) in enumerate(zip(texts, means, strict=True)):
        lit = np.argsort(-mean, kind="stable")[:MOST_LIT]
        lit = lit[mean[lit] > DIMMEST * mean.max()]
        remark = (
            f"It gets {mean.max():.1%} of the outlined one's attention."
            if gaze.is_reversed
            else f"{mean.max():.1%} of its attention is on the outlined one, and {mean.sum():.0%} on all."
        )
        words.append(Word(text, boxes[lit].tolist(), (mean[lit] / mean.max()).tolist(), remark, at == chosen))
    return words
