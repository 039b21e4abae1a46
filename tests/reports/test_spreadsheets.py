import csv

import pytest

from tests.reports.pages import rows_in
from vltk.reports.spreadsheets import is_formula, write_csv

FORMULAS = ["=1+1", "+1+1", "-1+1", "@SUM(A1)", "\t=1+1", "\r=1+1", "  =1+1", "a;=1+1", "a\n=1+1", 'a;"=1+1']


@pytest.mark.parametrize("separator", ",;\t")
def test_no_cell_begins_a_formula_whatever_a_spreadsheet_splits_at(tmp_path, separator):
    write_csv(path := tmp_path / "rows.csv", ["=header", "other"], [[text, text] for text in FORMULAS])
    with path.open(encoding="utf-8-sig", newline="") as file:
        cells = [cell for row in csv.reader(file, delimiter=separator) for cell in row]
    assert len(cells) > len(FORMULAS) and not [one for one in cells if one.lstrip().startswith(tuple("=+-@"))]
    assert all(map(is_formula, FORMULAS)) and not any(map(is_formula, ["-0.5", "-1e-05", "dev-1-0", "a=b"]))


def test_all_else_is_kept(tmp_path):
    row = {"number": -1.5, "text": 'a "dog", 猫\nand x=1 - 2', "none": None, "list": ["é", 2]}
    write_csv(path := tmp_path / "rows.csv", list(row), [row.values()])
    assert rows_in(path) == [row | {"number": "-1.5", "none": "", "list": '["é", 2]'}]
