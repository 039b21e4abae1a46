"""A user's own files as a trained model reads them: stored, and extracted, the way that its data was."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import pyarrow as pa

from vltk.batches.visuals import VisualSource
from vltk.devices import PRECISIONS, choose_precision
from vltk.errors import UsageError, VltkError
from vltk.features import make_plan
from vltk.features.codebook import CODEBOOK
from vltk.features.codes import CodesPlan
from vltk.features.given_boxes import COLUMNS, GivenBoxes
from vltk.features.interface import Plan
from vltk.features.shard import ShardJob, extract_shard
from vltk.jobs.local import run_jobs
from vltk.media.images import BadImage, ImageInfo, prepare_image
from vltk.media.recipe import Recipe
from vltk.progress import say
from vltk.sources.tables import BOXES
from vltk.stages.extract import options_like
from vltk.stages.fetch.pictures import Boxes, seen_through
from vltk.stages.fetch.records import key_of
from vltk.stages.hardware import Hardware
from vltk.stages.import_model import is_imported
from vltk.stages.model_inputs import visual_source
from vltk.stages.own_data import USUAL_RECIPE, own_input, recipe_options
from vltk.store.artifact import Artifact, PathLike
from vltk.store.files import copy
from vltk.store.manifest import Kind, Manifest
from vltk.store.shards import MEMBERS, SUCCESS
from vltk.systems import find_system
from vltk.systems.system import System
from vltk.train.saved import Config

INDEX = pa.schema({"key": pa.string(), "status": pa.string(), "width": pa.int32(), "height": pa.int32()})


class Photo(NamedTuple):
    name: str
    data: bytes

    @classmethod
    def read(cls, path: PathLike) -> "Photo":
        file = Path(path).expanduser()
        if not file.exists() or file.is_dir():
            cure = f"name its files, as in {file / '*.jpg'}" if file.is_dir() else "check the path"
            raise UsageError(f"{path} is not a file: {cure}.")
        return cls(str(path), file.read_bytes())


class Prepared(NamedTuple):
    source: VisualSource | None  # in which sample n is photo n
    infos: list[ImageInfo]


@dataclass(frozen=True)
class RawMedia:
    """Files become one shard in a temporary folder, which goes through the same code as any dataset's."""

    trained: Artifact
    system: System
    hardware: Hardware
    like: Artifact | None = None  # a dataset to store them like, in place of the model's own

    @contextmanager
    def prepared(self, photos: Iterable[Photo], boxes: Sequence[Sequence[float]] = ()) -> Iterator[Prepared]:
        """`boxes` are for a model whose regions are given, in pixels of the upright photo."""
        with TemporaryDirectory(prefix="vltk-") as folder:
            stored = _scratch(Path(folder), "dataset", {})
            names, infos = self._store(photos, stored)
            if not names:
                yield Prepared(None, [])
                return
            if self.plan:
                stored = self._extract(self.plan, stored, [in_stored_frame(boxes, info) for info in infos])
                for name, error in zip(names, stored.index()["error_message"].to_pylist(), strict=True):
                    if error:
                        raise VltkError(f"{name} gives no features, since {error}: leave it out.")
            yield Prepared(visual_source([stored], self.system, self.hardware.cores), infos)

    @cached_property
    def config(self) -> Config:
        return Config.read(self.trained.path)

    @cached_property
    def own(self) -> Artifact | None:
        return own_input(self.trained)

    @property
    def needs_boxes(self) -> bool:
        return bool(self.config.extractor and self.config.extractor["options"].get("boxes"))

    @cached_property
    def recipe(self) -> Recipe:
        if self.like:
            return Recipe(**recipe_options(self.like))
        if options := self.trained.manifest.details.get("recipe") or (self.own and recipe_options(self.own)):
            return Recipe(**options)
        if not is_imported(self.trained):
            say("The model's data is gone, so its pictures are taken to have been fetched with the defaults.")
        return Recipe(**USUAL_RECIPE)

    @cached_property
    def plan(self) -> Plan | None:
        """None for a model that reads pixels."""
        if find_system(self.config.arch).reads == "pixels":
            return None
        extractor = self.config.extractor
        if not extractor or extractor["options"]["features"] == "imported":
            raise UsageError(
                "This model reads imported features, which vltk cannot make from a photo: "
                "fine-tune it on features from `vltk extract`."
            )
        options = dict(extractor["options"])
        if options["features"] == "codes" and self.own:
            options = options_like(self.own) | {"precision": None}
        elif options["features"] == "codes" and "codebook" not in options:
            raise VltkError("This model's codebook is in its features, which are gone: put them back.")
        plan = make_plan(**options)
        if plan.media != "image":
            raise UsageError("This model reads videos, not photos: score it with `vltk eval --data`.")
        if plan.weights_hash() != extractor["weights"]:
            raise VltkError(
                "The extractor's weights have changed since this model was trained, so its answers would be "
                f"wrong: restore {options.get('backbone') or options.get('model') or 'them'}."
            )
        return plan

    def _store(self, photos: Iterable[Photo], dataset: Artifact) -> tuple[list[str], list[ImageInfo]]:
        names, infos = [], []
        with dataset.shards[0].writer(INDEX, [MEMBERS["image"]]) as writer:
            for number, (name, data) in enumerate(photos):
                try:
                    file, info = prepare_image(data, self.recipe)
                except BadImage as error:
                    raise VltkError(f"{name} cannot be read as a picture ({error}): leave it out.") from None
                writer.add({"key": key_of(number), "status": SUCCESS, **vars(info)}, {MEMBERS["image"]: file})
                names.append(name)
                infos.append(info)
        return names, infos

    def _extract(self, plan: Plan, dataset: Artifact, boxes: list[Boxes]) -> Artifact:
        given = self._given(boxes) if self.needs_boxes else None
        details = given.describe(plan.details) if given else plan.details
        features = _scratch(dataset.path / "features", "features", details)
        if isinstance(plan, CodesPlan):
            copy(plan.book.file, features.path / CODEBOOK)
        device = self.hardware.device
        precision = choose_precision(self.own.manifest.details.get("precision") if self.own else None, device)
        borrowed, cores = INDEX.empty_table(), 1 if device.type == "mps" else self.hardware.cores
        shards = dataset.shards[0], features.shards[0]
        job = ShardJob(
            *shards, plan, details, "", given, borrowed, set(), device, PRECISIONS[precision], cores
        )
        list(run_jobs(extract_shard, [job], workers=1))
        return features

    def _given(self, boxes: list[Boxes]) -> GivenBoxes:
        """They have no labels, so each has a row of zeros where the model's own had one."""
        assert self.config.extractor
        if not all(boxes):
            raise UsageError(
                "This model was trained on given boxes, and has no detector for a new photo: use another."
            )
        names = {member: known for member in COLUMNS if (known := self.config.extractor.get(member))}
        columns = {"key": list(map(key_of, range(len(boxes)))), "boxes": pa.array(boxes, BOXES)}
        table = pa.table(columns | {name: pa.nulls(len(boxes)) for name in COLUMNS.values()})
        return GivenBoxes(table, names, self.config.extractor["options"].get("regions"))


def in_stored_frame(boxes: Sequence[Sequence[float]], info: ImageInfo) -> Boxes:
    """From pixels of the upright photo to 0..1 of the stored picture, which may be cropped or framed."""
    width, height = info.original_width, info.original_height
    for box in boxes:
        if len(box) != 4 or not (0 <= box[0] < box[2] <= width and 0 <= box[1] < box[3] <= height):
            raise UsageError(
                f"The box {list(box)} is not x0,y0,x1,y1 in pixels of a {width} x {height} photo."
            )
    shares = [[x0 / width, y0 / height, x1 / width, y1 / height] for x0, y0, x1, y1 in boxes]
    return [list(map(float, box)) for box in seen_through(info.window, shares)]


def _scratch(folder: Path, kind: Kind, details: dict[str, Any]) -> Artifact:
    folder.mkdir(exist_ok=True)
    return Artifact(folder, Manifest(kind, {}, revisions=[1], details=details), 1)
