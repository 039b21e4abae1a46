"""Foreign tars as a dataset: they are indexed once, and stay where they are."""

from vltk.store.artifact import Artifact, PathLike
from vltk.store.manifest import Kind


def open_data(path: PathLike, *kinds: Kind, workers: int | None = None) -> Artifact:
    """The artifact at `path`, as `Artifact.open` gives it, or else the dataset that foreign tars make."""
    return Artifact.open(path, *kinds)
