import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vltk.errors import UsageError
from vltk.stages.filter.expression import Condition

TABLE = pa.table(
    {
        "width": pa.array([100, 70_000, 300], pa.int32()),
        "height": pa.array([200, 70_000, 200], pa.int32()),
        "caption": ["A Dog", "a cat", None],
        "clip score": [0.1, None, 0.4],
        "safe": [True, False, None],
    }
)


def holds(text):
    condition = Condition(text)
    return [
        n
        for n, kept in enumerate(condition.holds(TABLE.select(condition.columns(TABLE.column_names))))
        if kept.as_py()
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" width > 100", [1, 2]),
        (r"matches(caption, '\bcat\b')", [1]),
        ("100 < width <= 300", [2]),
        ("width / height > 1.4", [2]),
        ("width * height > 2 ** 32", [1]),
        ("min(width, height) >= 200 and not safe", [1]),
        ("abs(width - height) > -1 and safe == True", [0]),
        ("'dog' in lower(caption) or width == 300", [0, 2]),
        ("'cat' not in caption", [0]),
        ("width in [100, 300.0]", [0, 2]),
        ("caption not in ('a cat',)", [0]),
        ("caption is None", [2]),
        ("column('clip score') < 0.5", [0, 2]),
        ("not column('clip score') > 0.3", [0]),
        ("len(caption) == 5 and matches(caption, '^a')", [1]),
    ],
)
def test_conditions(text, expected):
    assert holds(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        *(
            "",
            "width = 3",
            "width > 1 AND height > 1",
            "width",
            "1 < 2",
            "caption > 3",
            "width in []",
            "len()",
        ),
        *(
            "caption.lower() == 'a'",
            "open('made', 'w')",
            "[width for width in caption]",
            "matches(caption, '(')",
        ),
        *("width > 10 ** 400 + 1" + "0" * 30, "-" * 5000 + "width > 1", "caption in caption", "widht > 1"),
    ],
)
def test_anything_else_is_refused(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError):
        holds(text)
    assert not list(tmp_path.iterdir())


def joined(template, *parts):
    return st.tuples(*parts).map(lambda chosen: template.format(*chosen))


NUMBERS = st.recursive(
    st.sampled_from(["width", "height", "2", "200", "0.5"]),
    lambda one: (
        joined("({} {} {})", one, st.sampled_from("+-*"), one)
        | joined("{}({}, {})", st.sampled_from(["min", "max"]), one, one)
        | joined("{}({})", st.sampled_from(["abs", "-", "1 / height * "]), one)
    ),
    max_leaves=3,
)
SIGNS = st.sampled_from(["<", "<=", "==", "!=", ">=", ">"])
CONDITIONS = st.recursive(
    joined("width {} {}", SIGNS, NUMBERS)
    | joined("{} {} height {} {}", NUMBERS, SIGNS, SIGNS, NUMBERS)
    | joined("height {} [{}, {}]", st.sampled_from(["in", "not in"]), NUMBERS, NUMBERS),
    lambda one: joined("not {}", one) | joined("({}) {} {}", one, st.sampled_from(["and", "or"]), one),
    max_leaves=3,
)


@settings(max_examples=100)
@given(CONDITIONS)
def test_a_condition_without_nulls_means_what_it_does_in_python(text):
    assert holds(text) == [at for at, row in enumerate(TABLE.to_pylist()) if eval(text, row)]
