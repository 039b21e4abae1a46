"""`--where`: a condition on columns, in Python's syntax. It is parsed and interpreted, never run."""

import ast
from collections.abc import Callable
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from vltk.errors import UsageError, unknown

LONGEST = 10_000  # characters


def _real(value: Any) -> Any:
    """So that a quotient is not rounded, and a product of 32-bit sizes cannot overflow."""
    return pc.cast(value, pa.float64(), safe=False) if pa.types.is_integer(value.type) else value


def _length(value: Any) -> Any:
    return pc.list_value_length(value) if pa.types.is_list(value.type) else pc.utf8_length(value)


def _matches(text: Any, pattern: Any) -> Any:
    """By RE2, in linear time. Whoever types '\\b' means a word's edge, though Python reads a backspace."""
    return pc.match_substring_regex(text, pattern.as_py().replace("\b", r"\b"))


ARITHMETIC = {
    ast.Add: pc.add,
    ast.Sub: pc.subtract,
    ast.Mult: pc.multiply,
    ast.Div: pc.divide,
    ast.Pow: pc.power,
}
COMPARISONS = {
    **{ast.Eq: pc.equal, ast.NotEq: pc.not_equal, ast.Lt: pc.less, ast.LtE: pc.less_equal},
    **{ast.Gt: pc.greater, ast.GtE: pc.greater_equal},
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "len": _length,
    "lower": lambda text: pc.utf8_lower(text),
    "abs": lambda number: pc.abs(number),
    "min": lambda *numbers: pc.min_element_wise(*numbers, skip_nulls=False),
    "max": lambda *numbers: pc.max_element_wise(*numbers, skip_nulls=False),
    "matches": _matches,
}


class Condition:
    def __init__(self, text: str) -> None:
        self.text = text.strip()
        if len(self.text) > LONGEST:
            raise UsageError(f"--where is longer than {LONGEST:,} characters: shorten it.")
        try:
            self._tree = ast.parse(self.text, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise self._refusal("it is not in Python's syntax") from None

    def columns(self, available: list[str]) -> list[str]:
        nodes = list(ast.walk(self._tree))
        called = [node.func for node in nodes if isinstance(node, ast.Call)]
        names = [name for node in nodes if node not in called and (name := _column_name(node))]
        for name in names:
            if name not in available:
                raise unknown("column", name, available)
        return list(dict.fromkeys(names))

    def holds(self, table: pa.Table) -> pa.ChunkedArray:
        """For each row. It does not where a null leaves the answer open."""
        try:
            result = self._value(self._tree, table)
        except (pa.ArrowException, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise self._refusal(f"its parts do not fit together ({error})") from None
        if result.type != pa.bool_() or isinstance(result, pa.Scalar):
            raise self._refusal("it is not a condition on any column")
        return result.fill_null(False)

    def _value(self, node: ast.expr, table: pa.Table) -> Any:
        def value(part: ast.expr) -> Any:
            return self._value(part, table)

        if name := _column_name(node):
            return table[name]
        match node:
            case ast.Constant(bool() | int() | float() | str() as constant):
                return pa.scalar(constant)
            case ast.BoolOp(operator, parts):
                return reduce(
                    pc.and_kleene if isinstance(operator, ast.And) else pc.or_kleene, map(value, parts)
                )
            case ast.UnaryOp(ast.Not(), operand):
                return pc.invert(value(operand))
            case ast.UnaryOp(ast.USub(), operand):
                return pc.negate(value(operand))
            case ast.BinOp(left, operator, right) if type(operator) in ARITHMETIC:
                return ARITHMETIC[type(operator)](_real(value(left)), _real(value(right)))
            case ast.Compare(first, operators, others):
                links = zip([first, *others], operators, others, strict=False)
                return reduce(pc.and_kleene, (self._compared(*link, table) for link in links))
            case ast.Call(ast.Name(function), arguments, []) if function in FUNCTIONS:
                return FUNCTIONS[function](*map(value, arguments))
        raise self._refusal(f"`{ast.unparse(node)}` is not among the operators and functions that it knows")

    def _compared(self, left: ast.expr, operator: ast.cmpop, right: ast.expr, table: pa.Table) -> Any:
        subject = self._value(left, table)
        match operator, right:
            case ast.Is() | ast.Eq(), ast.Constant(None):
                return pc.is_null(subject)
            case ast.IsNot() | ast.NotEq(), ast.Constant(None):
                return pc.is_valid(subject)
            case ast.NotIn(), _:
                return pc.invert(self._compared(left, ast.In(), right, table))
            case ast.In(), ast.List(choices) | ast.Tuple(choices) | ast.Set(choices):
                return reduce(pc.or_kleene, (pc.equal(subject, self._value(one, table)) for one in choices))
            case ast.In(), _:
                return pc.match_substring(self._value(right, table), subject.as_py())
            case ast.Is() | ast.IsNot(), _:
                raise self._refusal("`is` goes with None only")
        return COMPARISONS[type(operator)](subject, self._value(right, table))

    def _refusal(self, cause: str) -> UsageError:
        return UsageError(
            f"--where {self.text[:200]!r} cannot be used, since {cause}: "
            "write one such as \"width >= 256 and split == 'train' and 'dog' in lower(caption)\"."
        )


def _column_name(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name) | ast.Call(ast.Name("column"), [ast.Constant(str() as name)]):
            return name
    return None
