"""The inputs of a run, split into what is trained on and what is held out from all of them."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.batches.examples import Examples, Modality, modality_of
from vltk.batches.identity import COLUMNS, image_ids
from vltk.errors import UsageError, VltkError, unknown
from vltk.sources.source import TRAIN
from vltk.store.artifact import Artifact
from vltk.store.parquet import concat
from vltk.store.shards import FILTERED, REPLACED
from vltk.store.splits import SEEN, TEST, VALIDATION_NAMES, resolve_splits, validation_split


def dataset_of(artifact: Artifact) -> Artifact:
    return artifact.first_input if artifact.kind == "features" else artifact


def with_images(inputs: Sequence[Artifact]) -> list[Artifact]:
    """The inputs whose samples a mixture numbers, in that order."""
    return [one for one in inputs if one.media != "text"]


@dataclass(frozen=True)
class Ingredient:
    artifact: Artifact
    modality: Modality
    training: Examples
    validation: Examples
    train_splits: list[str]
    val_splits: list[str]
    first_sample: int  # the number that the mixture gives the first of its samples
    left_out: int  # examples of the training splits whose image is held out, here or in another input


class Stage(NamedTuple):
    """What an earlier run was given."""

    inputs: Sequence[Artifact]
    train_split: str
    val_split: str | None


@dataclass(frozen=True)
class _Input:
    artifact: Artifact
    ids: np.ndarray  # of its dataset's stored images
    images: dict[str, np.ndarray]  # by split
    lost: dict[str, np.ndarray]  # those that a filter dropped, by split
    first_sample: int

    def examples(self, table: str | None) -> Examples:
        dataset = dataset_of(self.artifact)
        if table:
            return Examples.read_table(dataset, self.artifact, table, self.ids).after(self.first_sample)
        if (modality := modality_of(dataset)) == "texts":
            return Examples.read_texts(dataset)
        read = Examples.read if modality == "pairs" else Examples.read_images
        return read(dataset, self.artifact, self.ids).after(self.first_sample)

    def held_out(self, trained: Collection[str], validated: Collection[str]) -> list[np.ndarray]:
        return [
            found
            for split, found in [*self.images.items(), *self.lost.items()]
            if split not in trained and (split in (validated or VALIDATION_NAMES) or TEST.search(split))
        ]


def read_mixture(
    inputs: Sequence[Artifact],
    train_split: str,
    val_split: str | None,
    tables: Sequence[tuple[int, str]] = (),
    earlier: Sequence[Stage] = (),
) -> list[Ingredient]:
    """An ingredient for each input or, for tasks, for each of `tables`: an input's number and a table's name.

    A split's name need only be known to one input. An input with none of `val_split` uses its own.
    """
    if not tables and not with_images(inputs):
        raise UsageError("Text alone cannot train a vision-language model: add an input that has images.")
    # What a dataset that is trained on again holds out is for this run's options to say.
    again = {dataset_of(one).path for one in inputs}
    before = [(one, stage) for stage in earlier for one in stage.inputs if dataset_of(one).path not in again]
    surveyed = _survey([*inputs, *(one for one, _ in before)])
    uses = [(surveyed[at], table) for at, table in tables or dict.fromkeys(range(len(inputs))).items()]
    examples = [one.examples(table) for one, table in uses]

    names = [part.splits() for part in examples]
    trained = _resolve(train_split, names, by_any_name=False)
    asked = _resolve(val_split, names, by_any_name=True) if val_split else [[] for _ in names]
    validated = [
        chosen or list(filter(None, [validation_split({*own, *(() if table else one.images)} - set(train))]))
        for chosen, own, (one, table), train in zip(asked, names, uses, trained, strict=True)
    ]
    held_out = [np.empty(0, np.int32)]
    for (one, _), train, val in zip(uses, trained, validated, strict=True):
        held_out += one.held_out(train, val)
    for one, (_, stage) in zip(surveyed[len(inputs) :], before, strict=True):
        held_out += one.held_out(
            *(_known(split, one.images) for split in (stage.train_split, stage.val_split))
        )
    ingredients = []
    for (one, table), part, train, val in zip(uses, examples, trained, validated, strict=True):
        if not train:
            raise UsageError(
                f"{one.artifact.path} has no split {train_split}: add one of "
                f"{', '.join(sorted(part.splits()))} to --train-split, with a +."
            )
        # Any other split of its own may be scored one day.
        own = [found for split, found in one.images.items() if split not in train]
        named = part.are_in(train)
        clean = named & ~part.show(np.concatenate([*held_out, *own]))
        if clean.sum() < 2:
            raise VltkError(
                f"Training needs at least 2 examples, and {train_split} of {one.artifact.path} has "
                f"{clean.sum()}{' whose image is not held out' * bool(named.sum() > clean.sum())}: "
                "fetch more."
            )
        modality = "pairs" if table else modality_of(dataset_of(one.artifact))
        halves = part.where(clean), part.where(part.are_in(val))
        left_out = int(named.sum() - clean.sum())
        ingredients.append(
            Ingredient(one.artifact, modality, *halves, train, val, one.first_sample, left_out)
        )
    return ingredients


def _survey(artifacts: Sequence[Artifact]) -> list[_Input]:
    """Their images are numbered together, so that one picture has one id in all."""
    pictured = with_images([dataset_of(one) for one in artifacts])
    dropped = [_dropped_by_filter(dataset) for dataset in pictured]
    all_ids = image_ids(pictured, dropped) if pictured else []
    found = zip(pictured, all_ids, dropped, all_ids[len(pictured) :], strict=False)
    surveyed, first_sample = [], 0
    for artifact in artifacts:
        if artifact.media == "text":
            surveyed.append(_Input(artifact, np.empty(0, np.int32), {}, {}, first_sample))
            continue
        dataset, ids, lost_rows, lost_ids = next(found)
        splits = lost_rows["split"].to_numpy()
        lost = {split: lost_ids[splits == split] for split in set(splits)}
        surveyed.append(_Input(artifact, ids, _images_by_split(dataset, ids), lost, first_sample))
        first_sample += sum(len(artifact.stored_in(shard, [])) for shard in artifact.shards)
    return surveyed


def _known(wanted: str | None, names: Collection[str]) -> list[str]:
    """The names among these of the wanted splits."""
    found = []
    for split in wanted.split("+") if wanted else ():
        with suppress(UsageError):
            found += resolve_splits(split, names)
    return found


def _dropped_by_filter(dataset: Artifact) -> pa.Table:
    """They are still held out: models are compared on the dataset as it was before the filter."""
    is_dropped = (pc.field("status") == FILTERED) & (pc.field("failure") != REPLACED)
    parts = (shard.index(["status", "failure", "split", *COLUMNS]) for shard in dataset.shards)
    return concat(part.filter(is_dropped & (pc.field("split") != TRAIN)) for part in parts)


def _resolve(wanted: str, names: Sequence[Collection[str]], by_any_name: bool) -> list[list[str]]:
    """For each input, its own names for those of the wanted splits that it has.

    Training on one input's `val` must not take in another's `minival`, which may stand for it elsewhere.
    """
    found: list[list[str]] = [[] for _ in names]
    for split in wanted.split("+"):
        is_exact = not by_any_name and any(split in own for own in names)
        known = False
        for own, resolved in zip(names, found, strict=True):
            with suppress(UsageError):
                resolved += resolve_splits(split, {split} & {*own} if is_exact else own)
                known = True
        if not known:
            raise unknown("split", split, sorted({name for own in names for name in own}))
    return found


def _images_by_split(dataset: Artifact, ids: np.ndarray) -> dict[str, np.ndarray]:
    """An image is in the splits of its examples, in whatever table, or in its own if it has none."""
    found: dict[str, list[np.ndarray]] = defaultdict(list)
    strays = []  # the second image of a pair may lie in another shard

    def note(uses: pa.Table, keys: pa.ChunkedArray, own_ids: np.ndarray) -> pa.Table:
        """Return the uses whose key is not among these."""
        images = pa.array(own_ids).take(pc.index_in(uses["key"], keys))
        for split in pc.unique(uses["split"]).to_pylist():
            found[split].append(images.filter(pc.equal(uses["split"], split)).drop_null().to_numpy())
        return uses.filter(images.is_null())

    before, idle = 0, []
    for shard in dataset.shards:
        stored = dataset.stored_in(shard, ["key", "split"])
        own_ids, before = ids[before : before + len(stored)], before + len(stored)
        unused = stored.append_column("image", pa.array(own_ids))
        for name in shard.table_names():
            media, splits = dataset.table_in(shard, name, ["media", "split"]).columns
            uses = pa.table(
                {"key": pc.list_flatten(media), "split": splits.take(pc.list_parent_indices(media))}
            )
            strays.append(note(uses, stored["key"], own_ids))
            unused = unused.filter(pc.invert(pc.is_in(unused["key"], uses["key"])))
        idle.append(unused)
    alone = pa.concat_tables(idle)
    if any(strays):
        note(elsewhere := pa.concat_tables(strays), dataset.stored(["key"])["key"], ids)
        alone = alone.filter(pc.invert(pc.is_in(alone["key"], elsewhere["key"])))
    note(alone, alone["key"], alone["image"].to_numpy())
    found.pop(SEEN, None)  # which holds out no image
    return {split: np.concatenate(parts) for split, parts in found.items()}
