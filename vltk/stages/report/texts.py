"""Which of a table's columns says what an example is about."""

from collections.abc import Collection, Iterator

from vltk.sources.tables import KINDS, TABLES, columns_of

TEXT_COLUMNS = ("question", "caption", "sentence", "sentence1", "text", "instruction", "task")
SHORTEST_WORD = 4  # letters, which leaves out most of those that every text has
FIRST_TABLES = ("captions", "text", "qa", "subtitles")


def text_column(table: str) -> str | None:
    names = dict(columns_of(table)) if table in TABLES or table in KINDS else {}
    return next((name for name in TEXT_COLUMNS if name in names), None)


def text_tables(tables: Collection[str], first: Collection[str] = ()) -> Iterator[tuple[str, str]]:
    """Those that have text, each with its column. The ones that pretraining reads come first."""
    for name in dict.fromkeys([*first, *FIRST_TABLES, *tables]):
        if name in tables and (column := text_column(name)):
            yield name, column
