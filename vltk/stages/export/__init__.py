"""The export stage: a model or its predictions become a folder that another tool reads, or an int8 model."""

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
    int8: bool = False,
    best: bool = False,
    average: bool = False,
    partial: bool = False,
    data: PathLike | None = None,
    limit: int | None = None,
    workers: int | None = None,
    output: PathLike | None = None,
    dry_run: bool = False,
) -> Path:
    """Save a model or scores in another form, and return the folder. See `vltk export` for the keywords."""
    if int8:
        if to or partial:
            raise UsageError(
                f"--int8 makes a model for vltk itself: leave out --{'to' if to else 'partial'}."
            )
        from vltk.stages.export.int8 import export_int8  # which imports torch

        return export_int8(model, best, average, data, limit, workers, output, dry_run)
    if data or limit:
        raise UsageError(
            "--data and --limit say what an int8 model is measured on: add --int8, or leave them out."
        )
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
