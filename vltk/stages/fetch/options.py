"""Checking the options of `fetch`, and sharing them out among the parts that read them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from vltk.download.policy import Policy
from vltk.errors import UsageError, unknown
from vltk.media.recipe import ENCODE_FORMATS, RESIZE_MODES, SQUARE_MODES, Recipe
from vltk.sources.cells import HASH_BY_LENGTH
from vltk.sources.source import NO_SUBTITLES, Request, Source
from vltk.stages.fetch.engines import OWN, SITES, check_engine
from vltk.stages.fetch.pictures import PictureRecorder
from vltk.stages.fetch.records import NOT_VIDEO, Recorder

IMAGE_SIZE = 512
ALL_ROWS = 10**15  # a --limit of more would overflow
POSITIVE = ("limit", "image_size", "timeout", "per_host", "max_image_area", "fps")
VIDEO_POLICY = {"max_bytes": 4_000_000_000, "timeout": 900, "stall": 30, "in_flight": 12}
MEDIA = ("image", "video")
PATHS = ("from_", "captions", "boxes")


@dataclass(frozen=True)
class Options:
    request: Request  # which rows
    recorder: Recorder  # how they are stored
    policy: Policy  # how they are downloaded
    limit: int | None
    self_contained: bool
    engine: str
    site_subtitles: str | None = None  # their language

    @classmethod
    def of(cls, keywords: dict[str, Any], source: Source | None = None) -> Self:
        """Each part takes its own keywords out of those given. None stands for the default."""
        given = {name: value for name, value in keywords.items() if value is not None}
        for name in POSITIVE:
            if not given.get(name, 1) > 0:
                raise UsageError(f"--{name.replace('_', '-')} must be more than 0, not {given[name]}.")
        request = _request(given)
        media, hashing = source.media if source else "image", _hashing(given, request)
        if request.media not in (None, media):
            raise UsageError(f"This source is not of {request.media}s: leave --media out.")
        if media == "video":
            recorder = _video_recorder(given, hashing)
            given = VIDEO_POLICY | given
        elif "fps" in given:
            raise UsageError("--fps is for videos: leave it out, or pass --media video.")
        else:
            recorder = PictureRecorder(recipe=_recipe(given), **hashing)
        recorder.check_extra_names(request.save_additional_columns or ())
        policy = Policy(verify_tls=not given.pop("ignore_ssl_certificate", False), **_take(given, Policy))
        limit, self_contained = given.pop("limit", None), given.pop("self_contained", False)
        limit = limit and min(limit, ALL_ROWS)
        check_engine(engine := given.pop("engine", OWN), media)
        for name in given:
            raise TypeError(f"fetch() got an unexpected keyword argument {name!r}")
        language = request.subtitles or (source and source.subtitles) or NO_SUBTITLES
        return cls(
            request,
            recorder,
            policy,
            limit,
            self_contained,
            engine,
            None if language == NO_SUBTITLES else language,
        )

    @property
    def worth_retrying(self) -> frozenset[str]:
        """The failures of an earlier run that this one tries again."""
        return self.policy.worth_retrying | ({NOT_VIDEO} if self.engine == SITES else set())

    def identity(self) -> dict[str, Any]:
        """What decides the result, besides the source. A default is never listed."""
        return self.recorder.identity() | ({"self_contained": True} if self.self_contained else {})


def request_of(keywords: dict[str, Any]) -> Request:
    """It finds the source, on which the other options depend."""
    given = {name: value for name, value in keywords.items() if value is not None}
    return _request({"media": "video" if given.get("engine") == SITES else None} | given)


def _video_recorder(given: dict[str, Any], hashing: dict[str, Any]) -> Recorder:
    from vltk.media.cutting import find_ffmpeg  # PyAV is slow to import
    from vltk.stages.fetch.videos import VideoRecorder

    image_size, fps = given.pop("image_size", None), given.pop("fps", None)
    for name in _take(given, Recipe):
        raise UsageError(f"--{name.replace('_', '-')} does not apply to videos: leave it out.")
    if image_size or fps:
        find_ffmpeg()
    return VideoRecorder(image_size=image_size, fps=fps and float(fps), **hashing)


def _take(given: dict[str, Any], part: Any) -> dict[str, Any]:
    return {field.name: given.pop(field.name) for field in fields(part) if field.name in given}


def _request(given: dict[str, Any]) -> Request:
    chosen = _take(given, Request)
    if chosen.get("media") not in (None, *MEDIA):
        raise unknown("--media", chosen["media"], MEDIA)
    chosen |= {name: Path(chosen[name]).expanduser() for name in PATHS if name in chosen}
    chosen["save_additional_columns"] = _column_names(chosen.get("save_additional_columns", ())) or None
    return Request(**{name: value for name, value in chosen.items() if value is not False})


def _column_names(given: str | Sequence[str]) -> list[str]:
    names = given.split(",") if isinstance(given, str) else given
    return list(dict.fromkeys(name.strip() for name in names if name.strip()))


def _recipe(given: dict[str, Any]) -> Recipe:
    """A square mode is chosen to get one size, and a quality to have it applied, unless the user objects."""
    chosen: dict[str, Any] = {"image_size": IMAGE_SIZE} | _take(given, Recipe)
    asked = Recipe(**chosen)
    if asked.resize_mode not in RESIZE_MODES:
        raise unknown("--resize-mode", asked.resize_mode, RESIZE_MODES)
    if asked.encode_format not in ENCODE_FORMATS:
        raise unknown("--encode-format", asked.encode_format, ENCODE_FORMATS)
    # img2dataset gives PNG a compression level there, which changes no pixel.
    if asked.encode_format == "png" and chosen.pop("encode_quality", None) not in (None, *range(10)):
        raise UsageError("--encode-quality does not apply to PNG, which loses nothing: leave it out.")
    if not 1 <= (quality := chosen.get("encode_quality", Recipe.encode_quality)) <= 100:
        raise UsageError(f"--encode-quality must be from 1 to 100, not {quality}.")
    if not asked.max_aspect_ratio >= 1:
        raise UsageError("--max-aspect-ratio is the long side over the short one: give 1 or more.")
    implied: dict[str, Any] = {
        "enlarge": asked.resize_mode in SQUARE_MODES,
        "skip_reencode": quality == Recipe.encode_quality,
    }
    return Recipe(**implied | chosen)


def _hashing(given: dict[str, Any], request: Request) -> dict[str, Any]:
    name, keep_mismatches = given.pop("compute_hash", "sha256"), given.pop("keep_mismatches", False)
    if name not in HASH_BY_LENGTH.values():
        raise unknown("--compute-hash", name, HASH_BY_LENGTH.values())
    if keep_mismatches and not request.verify_hash:
        raise UsageError("--keep-mismatches needs a column of hashes: name it with --verify-hash.")
    return {"other_hash": None if name == "sha256" else name, "keep_mismatches": keep_mismatches}
