"""The export stage: a model or its predictions become a folder that another tool reads."""

from pathlib import Path

from vltk.errors import UsageError, unknown
from vltk.store.artifact import Artifact, PathLike
from vltk.store.manifest import MANIFEST
from vltk.store.paths import locate

FORMS = ("transformers", "submission")


def export(
    model: PathLike,
    *,
    to: str | None = None,
    best: bool = False,
    average: bool = False,
    partial: bool = False,
    output: PathLike | None = None,
    dry_run: bool = False,
) -> Path:
    """Save a model or scores in another form, and return the folder. See `vltk export` for the keywords."""
    if to is None:
        is_scores = (locate(model) / MANIFEST).is_file() and Artifact.peek(model).kind == "scores"
        to = "submission" if is_scores else "transformers"
    if to not in FORMS:
        raise unknown("form", to, FORMS)
    if to == "submission":
        if best or average:
            raise UsageError(
                "Scores have no weights to choose among: give --best or --average to `vltk eval`."
            )
        from vltk.stages.export.submission import export_submission

        return export_submission(Artifact.open(model, "scores"), partial, output, dry_run)
    if partial:
        raise UsageError("--partial is for a submission, and this exports a model: leave it out.")
    from vltk.stages.export.model import export_model  # which imports torch

    return export_model(model, best, average, output, dry_run)
