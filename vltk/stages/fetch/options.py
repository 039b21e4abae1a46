"""Checking the options of `fetch` that say how images are stored."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from vltk.errors import UsageError, unknown
from vltk.media.recipe import RESIZE_MODES, SQUARE_MODES, Recipe
from vltk.sources.cells import HASH_BY_LENGTH
from vltk.stages.fetch.records import Recorder


def check_positive(**options: float | None) -> None:
    for name, value in options.items():
        if value is not None and not value > 0:
            raise UsageError(f"--{name.replace('_', '-')} must be more than 0, not {value}.")


def column_names(given: str | Sequence[str]) -> list[str]:
    names = given.split(",") if isinstance(given, str) else given
    return list(dict.fromkeys(name.strip() for name in names if name.strip()))


def make_recipe(enlarge: bool | None, skip_reencode: bool | None, **given: Any) -> Recipe:
    """A square mode is chosen to get one size, and a quality to have it applied, unless the user objects."""
    mode, quality = given["resize_mode"], given["encode_quality"]
    if mode not in RESIZE_MODES:
        raise unknown("--resize-mode", mode, RESIZE_MODES)
    if not 1 <= quality <= 100:
        raise UsageError(f"--encode-quality must be from 1 to 100, not {quality}.")
    if not given["max_aspect_ratio"] >= 1:
        raise UsageError("--max-aspect-ratio is the long side over the short one: give 1 or more.")
    return Recipe(
        enlarge=mode in SQUARE_MODES if enlarge is None else enlarge,
        skip_reencode=quality == Recipe.encode_quality if skip_reencode is None else skip_reencode,
        **given,
    )


def make_recorder(
    recipe: Recipe, compute_hash: str, keep_mismatches: bool, verify_hash: str | None
) -> Recorder:
    if compute_hash not in HASH_BY_LENGTH.values():
        raise unknown("--compute-hash", compute_hash, HASH_BY_LENGTH.values())
    if keep_mismatches and not verify_hash:
        raise UsageError("--keep-mismatches needs a column of hashes: name it with --verify-hash.")
    return Recorder(recipe, None if compute_hash == "sha256" else compute_hash, keep_mismatches)


def identity_of(recorder: Recorder) -> dict[str, Any]:
    """The choices that differ from the defaults, as a dataset's manifest lists them."""
    defaults = asdict(Recipe())
    chosen = {name: value for name, value in asdict(recorder.recipe).items() if value != defaults[name]}
    hashing = {"compute_hash": recorder.other_hash, "keep_mismatches": recorder.keep_mismatches}
    return chosen | {name: value for name, value in hashing.items() if value}
