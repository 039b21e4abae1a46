"""The extract stage: a dataset's images or videos become features, shard for shard."""

from pathlib import Path
from typing import Any

from vltk.features import EMBEDDING
from vltk.features.codebook import CODEBOOK
from vltk.jobs.runner import open_runner
from vltk.progress import say
from vltk.stages.adopt import Names, open_data
from vltk.stages.extract.extraction import Extraction
from vltk.store.artifact import Artifact, PathLike
from vltk.store.manifest import Kind
from vltk.store.parts import Part


def extract(
    dataset: Names,
    *,
    features: str = "region",
    output: PathLike | None = None,
    workers: int | None = None,
    part: str | None = None,
    runner: str = "local",
    device: str | None = None,
    precision: str | None = None,
    dry_run: bool = False,
    **settings: Any,
) -> Path:
    """Extract features from a dataset, and return the folder that holds them.

    The keywords are the options of `vltk extract`; `settings` are those of the kind of features. Calling it
    again finishes an interrupted run, and computes only the shards that the dataset has gained.
    """
    share = Part.parse(part)
    with open_runner(runner, workers) as opened:
        kinds: list[Kind] = ["dataset", "features"] if features == EMBEDDING else ["dataset"]
        given = open_data(dataset, *kinds, workers=workers)
        work = Extraction(given, features, settings, output, precision, opened, share)
        if work.out.is_complete:
            say(f"extract: {work.out.path} is already complete.")
            return work.out.path if dry_run else work.out.reuse(*work.files)
        if features == EMBEDDING:
            from vltk.stages.embedding import with_model_input

            if not (plan := with_model_input(work.plan, given, dry_run, workers=workers, device=device)):
                return work.out.path
            work.plan = plan
        work.arrange(device)
        work.announce()
        return work.out.path if dry_run else work.run(device)


def options_like(features: Artifact) -> dict[str, Any]:
    """The keywords of `extract` that give another dataset features that mean the same as these."""
    has_codebook = CODEBOOK in features.manifest.files
    return features.manifest.options | ({"codebook": str(features.path)} if has_codebook else {})
