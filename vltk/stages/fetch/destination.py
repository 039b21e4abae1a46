"""Which dataset a fetch writes: a new one, or one that it continues or updates."""

from typing import Any

from vltk.errors import UsageError
from vltk.progress import say
from vltk.stages.fetch.plan import Plan
from vltk.store import workspace
from vltk.store.artifact import PathLike
from vltk.store.manifest import MANIFEST, Manifest
from vltk.store.output import Output, readable
from vltk.store.paths import locate

CONTENTS = ("list", "files", "captions", "boxes")  # the options that are fingerprints of a source's files


def destination(
    name: str, options: dict[str, Any], limit: int | None, folder: PathLike | None, update: bool
) -> Output:
    """Under `update` its manifest may have older `CONTENTS` than `options`.

    The limit is no part of a dataset's name, unless that dataset has already grown past it.
    """
    out = _in_workspace(name, options, update) if folder is None else _named(name, options, folder, update)
    held = Plan.of(out).rows
    if limit is None or held <= limit:
        return out
    if folder is not None:
        raise UsageError(f"{out.path} already has {held:,} rows, more than {limit:,}: choose another -o.")
    say(f"{out.path} already has {held:,} rows, so the first {limit:,} get a folder of their own.")
    return _in_workspace(f"{name[:40]}-first-{limit}", options, update)


def _named(name: str, options: dict[str, Any], folder: PathLike, update: bool) -> Output:
    path = locate(folder)
    if (path / MANIFEST).is_file() and _is_older(earlier := Manifest.read(path).options, options):
        if not update:
            raise UsageError(
                f"The source has changed since {path} was made from it: pass --update to follow it, "
                "or choose another -o."
            )
        options = earlier
    return Output("dataset", name, options, folder=path)


def _in_workspace(name: str, options: dict[str, Any], update: bool) -> Output:
    """An updated dataset keeps the folder that its first source named, so it has to be looked for."""
    manifests = workspace.home().glob(f"{readable(name) or 'dataset'}-{'?' * 8}/{MANIFEST}")
    latest_first = sorted(manifests, key=lambda path: -path.stat().st_mtime_ns)
    found = {path.parent: Manifest.read(path.parent).options for path in latest_first}
    same = [path for path in found if found[path] == options]
    older = [path for path in found if update and _is_older(found[path], options)]
    for path in same + older:
        return Output("dataset", name, found[path], folder=path)
    try:
        return Output("dataset", name, options)
    except UsageError:  # the folder is taken: this is such a first source, wanted again as it was
        return _in_workspace(f"earlier-{name}", options, update)


def _is_older(earlier: dict[str, Any], options: dict[str, Any]) -> bool:
    """Whether they differ in what the source's files hold, and in nothing else."""
    if earlier == options or earlier.keys() != options.keys():
        return False
    return all(earlier[name] == options[name] for name in options if name not in CONTENTS)
