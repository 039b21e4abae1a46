"""A user's own files as a trained model reads them: stored, and extracted, the way that its data was."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import pyarrow as pa

from vltk.batches.joined import JOINED, joined, others_of
from vltk.batches.mixture import dataset_of
from vltk.batches.subtitles import Subtitles
from vltk.batches.videos import VideoSource
from vltk.batches.visuals import VisualSource
from vltk.devices import PRECISIONS, choose_precision
from vltk.errors import UsageError, VltkError
from vltk.features import make_plan, options_for
from vltk.features.codebook import CODEBOOK
from vltk.features.codes import CodesPlan
from vltk.features.given_boxes import COLUMNS, GivenBoxes
from vltk.features.interface import Plan
from vltk.features.shard import ShardJob, extract_shard
from vltk.jobs.local import run_jobs
from vltk.media.images import BadImage, ImageInfo, prepare_image
from vltk.media.recipe import Recipe
from vltk.progress import say
from vltk.sources.locations import names_image, names_video
from vltk.sources.tables import BOXES
from vltk.stages.extract import options_like
from vltk.stages.fetch.pictures import Boxes, seen_through
from vltk.stages.fetch.records import key_of
from vltk.stages.hardware import Hardware
from vltk.stages.import_model import is_imported
from vltk.stages.model_inputs import refuse_pictures_only, visual_source
from vltk.stages.own_data import USUAL_RECIPE, own_input, recipe_options, with_own_codebook
from vltk.store.artifact import Artifact, PathLike
from vltk.store.files import copy
from vltk.store.manifest import Kind, Manifest
from vltk.store.shards import MEMBERS, SUCCESS
from vltk.systems import find_system
from vltk.systems.system import System
from vltk.train.saved import Config

MAIN = "main"  # among the names of joined streams
INDEX = pa.schema({"key": pa.string(), "status": pa.string(), "width": pa.int32(), "height": pa.int32()})


class Photo(NamedTuple):
    name: str
    data: bytes

    @classmethod
    def read(cls, path: PathLike) -> "Photo":
        return cls(str(path), existing_file(path).read_bytes())


def existing_file(path: PathLike) -> Path:
    file = Path(path).expanduser()
    if not file.exists() or file.is_dir():
        cure = f"name its files, as in {file / '*.jpg'}" if file.is_dir() else "check the path"
        raise UsageError(f"{path} is not a file: {cure}.")
    return file


class Prepared(NamedTuple):
    source: VisualSource | None  # in which sample n is file n
    infos: list[ImageInfo]  # none for videos


@dataclass(frozen=True)
class RawMedia:
    """Files become one shard in a temporary folder, which goes through the same code as any dataset's."""

    trained: Artifact
    system: System
    hardware: Hardware
    like: Artifact | None = None  # a dataset to store them like, in place of the model's own
    _plans: dict[str, dict[str, Plan]] = field(default_factory=dict)  # by media, once they are needed

    @contextmanager
    def prepared(self, photos: Iterable[Photo], boxes: Sequence[Sequence[float]] = ()) -> Iterator[Prepared]:
        """`boxes` are for a model whose regions are given, in pixels of the upright photo."""
        with TemporaryDirectory(prefix="vltk-") as folder:
            stored = _scratch(Path(folder), "dataset", {})
            names, infos = self._store(photos, stored)
            if not names:
                yield Prepared(None, [])
                return
            yield Prepared(
                self._source(stored, names, [in_stored_frame(boxes, info) for info in infos]), infos
            )

    @contextmanager
    def opened(self, paths: Sequence[PathLike], boxes: Sequence[Sequence[float]] = ()) -> Iterator[Prepared]:
        """Photos, or else videos, each with the subtitles that lie beside it."""
        if not any(are_videos := list(map(self._is_video, paths))):
            with self.prepared(map(Photo.read, paths), boxes) as prepared:
                yield prepared
            return
        from vltk.stages.raw_videos import store_videos  # PyAV is slow to import

        names = list(map(str, paths))
        if not all(are_videos):
            raise UsageError(
                f"{names[are_videos.index(False)]} is not a video, as others are: give it apart."
            )
        if boxes:
            raise UsageError("A box is a part of a photo, not of a video: leave out --box.")
        refuse_pictures_only(find_system(self.config.arch), f"{names[0]} is a video")
        with TemporaryDirectory(prefix="vltk-") as folder:
            stored = _scratch(Path(folder), "dataset", {"media": "video"})
            store_videos(list(map(existing_file, paths)), stored, self.stored_as if self._saw_videos else {})
            source = self._source(stored, names, [])
            assert isinstance(source, VideoSource)
            source.subtitles = Subtitles([stored])
            yield Prepared(source, [])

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
    def stored_as(self) -> dict[str, Any]:
        """The options of `fetch`."""
        if self.like:
            return recipe_options(self.like)
        if self.own and dataset_of(self.own).media == "video":
            return recipe_options(self.own)
        if options := self.trained.manifest.details.get("recipe") or (self.own and recipe_options(self.own)):
            return options
        if not is_imported(self.trained):
            say("The model's data is gone, so its pictures are taken to have been fetched with the defaults.")
        return USUAL_RECIPE

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe(**USUAL_RECIPE if self._saw_videos else self.stored_as)

    @property
    def _saw_videos(self) -> bool:
        return self.stored_as.get("media") == "video"

    def _is_video(self, path: PathLike) -> bool:
        """A GIF, or a file with no known ending, is what the model was trained on."""
        name = str(path)
        is_either = name.lower().endswith(".gif") or not names_image(name)
        return names_video(name) or (is_either and self._saw_videos)

    def _source(self, dataset: Artifact, names: list[str], boxes: list[Boxes]) -> VisualSource:
        if dataset.media not in self._plans:
            self._plans[dataset.media] = self._plans_for(dataset.media)
        made = {}
        for stream, plan in self._plans[dataset.media].items():
            made[stream] = self._extract(plan, stream, dataset, boxes)
            for name, error in zip(names, made[stream].index()["error_message"].to_pylist(), strict=True):
                if error:
                    raise VltkError(f"{name} gives no features, since {error}: leave it out.")
        return visual_source([joined(made.pop(MAIN, dataset), made)], self.system, self.hardware.cores)

    def _plans_for(self, media: str) -> dict[str, Plan]:
        """By stream. A model that reads pixels has no main one."""
        extractor = self.config.extractor or {"options": {"features": "imported"}}
        main = {} if find_system(self.config.arch).reads == "pixels" else {MAIN: extractor}
        streams = main | extractor.get(JOINED, {})
        return {stream: self._plan(stream, one, media) for stream, one in streams.items()}

    def _own_stream(self, stream: str) -> Artifact | None:
        return self.own and (self.own if stream == MAIN else others_of(self.own).get(stream))

    def _plan(self, stream: str, extractor: dict[str, Any], media: str) -> Plan:
        options, noun = dict(extractor["options"]), "video" if media == "video" else "photo"
        if options["features"] == "imported":
            raise UsageError(
                f"This model reads imported features, which vltk cannot make from a {noun}: "
                "fine-tune it on features from `vltk extract`."
            )
        if stream == MAIN:
            options = with_own_codebook(self.trained, options)
        if options["features"] == "codes" and (own := self._own_stream(stream)):
            options = options_like(own) | {"precision": None}
        elif options["features"] == "codes" and "codebook" not in options:
            raise VltkError("This model's codebook is in its features, which are gone: put them back.")
        plan = make_plan(**options_for(media, options) or options)
        if plan.media != media:
            raise UsageError(f"This model reads {plan.media}s, not {noun}s: give it those, or use another.")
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

    def _extract(self, plan: Plan, stream: str, dataset: Artifact, boxes: list[Boxes]) -> Artifact:
        given = self._given(boxes) if self.needs_boxes and stream == MAIN else None
        own = self._own_stream(stream)
        details = given.describe(plan.details) if given else plan.details
        features = _scratch(dataset.path / stream, "features", details)
        if isinstance(plan, CodesPlan):
            copy(plan.book.file, features.path / CODEBOOK)
        device = self.hardware.device
        as_trained = own.manifest.details.get("precision") if own else None
        precision = choose_precision(as_trained or plan.usual_precision, device)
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
