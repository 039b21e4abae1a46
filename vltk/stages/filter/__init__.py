"""The filter stage: a dataset becomes one that holds only what passes some rules, shard for shard."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vltk.errors import UsageError
from vltk.jobs.runner import open_runner
from vltk.progress import say
from vltk.stages.adopt import Names, open_data
from vltk.stages.adopt.drafts import MEDIA_MEMBER
from vltk.stages.filter.copies import Excluded
from vltk.stages.filter.rules import CAPTIONS, DEFAULT_DISTANCE, Rules
from vltk.stages.filter.run import Run
from vltk.stages.import_model import open_model
from vltk.store.artifact import Artifact, PathLike
from vltk.store.output import Output, stem
from vltk.store.parts import Part
from vltk.store.paths import listed


def filter_dataset(
    dataset: Names,
    *,
    where: str | Sequence[str] = (),
    min_image_size: int | None = None,
    max_aspect_ratio: float | None = None,
    min_caption_length: int | None = None,
    max_caption_length: int | None = None,
    min_words: int | None = None,
    max_words: int | None = None,
    duplicates: str | None = None,
    distance: int | None = None,
    model: PathLike | None = None,
    min_score: float | None = None,
    keep_share: float | None = None,
    exclude: Names = (),
    exclude_split: str | None = None,
    output: PathLike | None = None,
    workers: int | None = None,
    part: str | None = None,
    runner: str = "local",
    device: str | None = None,
    precision: str | None = None,
    dry_run: bool = False,
) -> Path:
    """Filter a dataset, and return the folder of the result. The keywords are the options of `vltk filter`.

    Calling it again finishes an interrupted run, and filters only the shards that the dataset has gained.
    """
    rules = Rules(
        tuple(listed(where)),
        *(min_image_size, max_aspect_ratio, min_caption_length, max_caption_length, min_words, max_words),
        *(duplicates, distance, min_score, keep_share),
    )
    exclude = listed(exclude or ())
    rules.check(model is not None, bool(exclude), exclude_split)
    share = Part.parse(part)
    source = open_data(dataset, "dataset", workers=workers)
    others = [open_data(other, "dataset", workers=workers) for other in exclude]
    trained = None if model is None else open_model(model)
    media = _media_of(source, others, rules, trained)
    looks = media == "image" and (duplicates == "near" or bool(others))
    if looks and distance is None:
        rules = replace(rules, distance=DEFAULT_DISTANCE)

    options = rules.given()
    if others:
        options |= {"exclude": [other.fingerprint for other in others], "exclude_split": exclude_split}
    if trained:
        options |= {"model": trained.fingerprint, "precision": precision}
    out = Output("dataset", f"{stem(source)}-filtered", options, [source], output)
    if out.is_complete:
        say(f"filter: {out.path} is already complete.")
        return out.path if dry_run else out.reuse()

    excluded = [Excluded(other, exclude_split, f"excluded-{n}") for n, other in enumerate(others)]
    with open_runner(runner, workers) as opened:
        run = Run(out, source, rules, excluded, media, looks, bool(trained), opened, share)
        if trained and run.verdicts:
            from vltk.stages.filter.scores import Scorer

            run.scorer = Scorer.prepare(trained, source, dry_run, device, precision, workers)
        run.announce()
        return out.path if dry_run else run.complete()


def _media_of(source: Artifact, others: list[Artifact], rules: Rules, trained: Artifact | None) -> str:
    media = source.media
    if media not in MEDIA_MEMBER:
        raise UsageError(f"{source.path} holds {media}: give `vltk filter` a dataset of images or videos.")
    for other in others:
        if other.media != media:
            raise UsageError(
                f"{other.path} holds no {media}s, as {source.path} does: leave out that --exclude."
            )
    if media == "video" and rules.duplicates == "near":
        raise UsageError("Only images have a perceptual hash: use `--duplicates exact` for videos.")
    if (rules.caption_limits or trained) and CAPTIONS not in source.table_names():
        raise UsageError(f"{source.path} has no captions: leave out the rules on their length and score.")
    return media
