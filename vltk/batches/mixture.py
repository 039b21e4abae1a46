"""The inputs of a run, split into what is trained on and what is held out from all of them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.batches.examples import Examples, Modality, modality_of, no_pairs
from vltk.batches.identity import image_ids
from vltk.errors import UsageError, VltkError, unknown
from vltk.store.artifact import Artifact
from vltk.store.splits import resolve_splits, validation_split


def dataset_of(artifact: Artifact) -> Artifact:
    return artifact.inputs()[0] if artifact.kind == "features" else artifact


def with_images(inputs: Sequence[Artifact]) -> list[Artifact]:
    """The inputs whose samples a mixture numbers, in that order."""
    return [one for one in inputs if one.manifest.details.get("media") != "text"]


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
    ids, first_samples = iter(image_ids(pictured)), [0]
    examples: list[Examples] = []
    images: list[dict[str, np.ndarray]] = []
    for artifact, dataset in zip(inputs, datasets, strict=True):
        if (modality := modality_of(dataset)) == "texts":
            examples.append(Examples.read_texts(dataset))
            images.append({})
            first_samples.append(first_samples[-1])
            continue
        read, own_ids = Examples.read if modality == "pairs" else Examples.read_images, next(ids)
        examples.append(read(dataset, artifact, own_ids).after(first_samples[-1]))
        images.append(_images_by_split(dataset, own_ids))
        first_samples.append(first_samples[-1] + len(artifact.stored(["key"])))

    names = [part.splits() for part in examples]
    trained = _resolve(train_split, names)
    asked = _resolve(val_split, names) if val_split else [[] for _ in names]
    validated = [
        chosen or list(filter(None, [validation_split({*own, *by_split} - set(train))]))
        for chosen, own, by_split, train in zip(asked, names, images, trained, strict=True)
    ]
    held_from_all = [
        found
        for by_split, train, val in zip(images, trained, validated, strict=True)
        for split, found in by_split.items()
        if split not in train and (split in val or split.startswith("test"))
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


def _resolve(wanted: str, names: Sequence[Collection[str]]) -> list[list[str]]:
    """For each input, its own names for those of the wanted splits that it has."""
    found: list[list[str]] = [[] for _ in names]
    for split in wanted.split("+"):
        refusals = 0
        for own, resolved in zip(names, found, strict=True):
            try:
                resolved += resolve_splits(split, own)
            except UsageError:
                refusals += 1
        if refusals == len(names):
            raise unknown("split", split, sorted({name for own in names for name in own}))
    return found


def _images_by_split(dataset: Artifact, ids: np.ndarray) -> dict[str, np.ndarray]:
    """An image is in the splits of its examples, in whatever table, or in its own if it has none."""
    stored = dataset.stored(["key", "split"])
    samples, splits = [], []
    for name in dataset.table_names():
        table = dataset.table(name, ["media", "split"])
        samples += pc.index_in(pc.list_flatten(table["media"]), value_set=stored["key"]).chunks
        splits += table["split"].take(pc.list_parent_indices(table["media"])).chunks
    used = pa.table(
        {"sample": pa.chunked_array(samples, pa.int32()), "split": pa.chunked_array(splits, pa.string())}
    )
    used = used.drop_null()
    unused = np.ones(len(stored), bool)
    unused[used["sample"].to_numpy()] = False
    alone = np.flatnonzero(unused).astype(np.int32)
    used = pa.concat_tables([used, pa.table({"sample": alone, "split": stored["split"].take(alone)})])
    return {
        split: ids[used.filter(pc.field("split") == split)["sample"].to_numpy()]
        for split in pc.unique(used["split"]).to_pylist()
    }
