"""The inputs of a run, split into what is trained on and what is held out from all of them."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.batches.examples import Examples, Modality, modality_of, no_pairs
from vltk.batches.identity import COLUMNS, image_ids
from vltk.errors import UsageError, VltkError, unknown
from vltk.sources.source import TRAIN
from vltk.store.artifact import Artifact
from vltk.store.shards import FILTERED, REPLACED, concat
from vltk.store.splits import TEST, VALIDATION_NAMES, resolve_splits, validation_split


def dataset_of(artifact: Artifact) -> Artifact:
    return artifact.inputs()[0] if artifact.kind == "features" else artifact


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


def read_mixture(inputs: Sequence[Artifact], train_split: str, val_split: str | None) -> list[Ingredient]:
    """A split's name need only be known to one input. An input with none of `val_split` uses its own."""
    datasets = [dataset_of(one) for one in inputs]
    if all(modality_of(dataset) == "images" for dataset in datasets):
        raise no_pairs(datasets[0])
    if not (pictured := with_images(datasets)):
        raise UsageError("Text alone cannot train a vision-language model: add an input that has images.")
    dropped = [_dropped_by_filter(dataset) for dataset in pictured]
    all_ids = image_ids(pictured, dropped)
    ids, first_samples = zip(all_ids, dropped, all_ids[len(pictured) :], strict=False), [0]
    examples: list[Examples] = []
    images: list[dict[str, np.ndarray]] = []
    lost: list[dict[str, np.ndarray]] = []
    for artifact, dataset in zip(inputs, datasets, strict=True):
        if (modality := modality_of(dataset)) == "texts":
            examples.append(Examples.read_texts(dataset))
            images.append({})
            lost.append({})
            first_samples.append(first_samples[-1])
            continue
        read = Examples.read if modality == "pairs" else Examples.read_images
        own_ids, lost_rows, lost_ids = next(ids)
        examples.append(read(dataset, artifact, own_ids).after(first_samples[-1]))
        images.append(_images_by_split(dataset, own_ids))
        splits = lost_rows["split"].to_numpy()
        lost.append({split: lost_ids[splits == split] for split in set(splits)})
        first_samples.append(
            first_samples[-1] + sum(len(artifact.stored_in(one, [])) for one in artifact.shards)
        )

    names = [part.splits() for part in examples]
    if train_split == TRAIN:
        for dataset, own_names in zip(datasets, names, strict=True):
            _refuse_held_out_tars(dataset, own_names)
    trained = _resolve(train_split, names, by_any_name=False)
    asked = _resolve(val_split, names, by_any_name=True) if val_split else [[] for _ in names]
    validated = [
        chosen or list(filter(None, [validation_split({*own, *by_split} - set(train))]))
        for chosen, own, by_split, train in zip(asked, names, images, trained, strict=True)
    ]
    held_from_all = [
        found
        for by_split, gone, train, val in zip(images, lost, trained, validated, strict=True)
        for split, found in [*by_split.items(), *gone.items()]
        if split not in train and (split in (val or VALIDATION_NAMES) or TEST.search(split))
    ]
    ingredients = []
    for at, (artifact, part) in enumerate(zip(inputs, examples, strict=True)):
        if not trained[at]:
            raise UsageError(
                f"{artifact.path} has no split {train_split}: add one of {', '.join(sorted(names[at]))} to "
                "--train-split, with a +."
            )
        # Any other split of its own may be scored one day.
        own = [found for split, found in images[at].items() if split not in trained[at]]
        named = part.are_in(trained[at])
        clean = named & ~np.isin(part["image"], np.concatenate([np.empty(0, np.int32), *held_from_all, *own]))
        if clean.sum() < 2:
            raise VltkError(
                f"Training needs at least 2 examples, and {train_split} of {artifact.path} has {clean.sum()}"
                f"{' whose image is not held out' * bool(named.sum() > clean.sum())}: fetch more."
            )
        ingredients.append(
            Ingredient(
                artifact,
                modality_of(datasets[at]),
                part.where(clean),
                part.where(part.are_in(validated[at])),
                trained[at],
                validated[at],
                first_samples[at],
                left_out=int(named.sum() - clean.sum()),
            )
        )
    return ingredients


def _refuse_held_out_tars(dataset: Artifact, splits: Collection[str]) -> None:
    """People call a trial's folder `test`, and do not expect that to name a split."""
    if dataset.manifest.options.get("source") == "tars" and TRAIN not in splits:
        found = "+".join(sorted(splits))
        raise UsageError(
            f"All the tars of {dataset.path} are held out as {found}, by their names, their folder's or "
            f"their JSON: rename them, or train on them as they are with --train-split {found}."
        )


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
    return {split: np.concatenate(parts) for split, parts in found.items()}
