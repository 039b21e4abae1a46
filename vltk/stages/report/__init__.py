"""The report stage: one page that shows an artifact."""

from importlib import import_module
from pathlib import Path

from vltk.errors import UsageError
from vltk.progress import say
from vltk.reports.page import SIGNATURE
from vltk.reports.spreadsheets import first_line, write_csv
from vltk.stages.adopt import is_foreign, open_data
from vltk.stages.report.subject import Subject
from vltk.store import workspace
from vltk.store.artifact import Artifact, PathLike
from vltk.store.output import readable, short_hash
from vltk.store.paths import locate

HEAD_BYTES = 1 << 16


def report(artifact: PathLike, *, output: PathLike | None = None, csv: PathLike | None = None) -> Path:
    """Write a page about an artifact, complete or not, and return the page's path.

    `output` is an .html file, or a folder for report.html. `csv` is a file for all the artifact's rows.
    """
    table = None if csv is None else locate(csv)
    if table and table.suffix.lower() != ".csv":
        raise UsageError(
            f"--csv takes the file to write, and {csv} does not end in .csv: name one that does."
        )
    found = open_data(artifact) if is_foreign(artifact) else Artifact.peek(artifact)
    page = _page_path(found, output)
    _refuse_to_replace(page, SIGNATURE, "-o")
    # A module for each kind, whose class is SUBJECT.
    subject: Subject = import_module(f"{__name__}.{found.kind}").SUBJECT(found)
    if table:
        header, rows = subject.rows()
        _refuse_to_replace(table, first_line(header).encode(), "--csv")
        write_csv(table, header, rows)
        say(f"report: the rows are in {table}")
    subject.page().write(page)
    return page


def _page_path(artifact: Artifact, output: PathLike | None) -> Path:
    if output is not None:
        path = locate(output)
        if path.suffix.lower() in (".html", ".htm"):
            return path
        if str(output) == "-" or (path.suffix and not path.is_dir() and not str(output).endswith("/")):
            raise UsageError(
                f"A report is an HTML file: give -o a name that ends in .html, or a folder as {output}/."
            )
        return path / "report.html"
    home, name = workspace.home(), artifact.path.name
    if artifact.path.parent != home:  # many folders are called `model`
        name = f"{readable(name)}-{short_hash(str(artifact.path))}"
    return home / "reports" / f"{name}.html"


def _refuse_to_replace(path: Path, sign: bytes, option: str) -> None:
    """Unless it is an earlier report's file, which has this sign near its start."""
    if path.is_file():
        with path.open("rb") as file:
            if sign in file.read(HEAD_BYTES):
                return
    if path.exists() or path.parent.is_file():
        taken = path if path.exists() else path.parent
        raise UsageError(f"{taken} is there already, and is no such report: choose another {option}.")
