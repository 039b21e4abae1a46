"""Choices that a model makes with its own weights, such as hard negatives. A teacher meets its student's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Choice = TypeVar("Choice")

_record: ContextVar[tuple[list[Any], bool] | None] = ContextVar("decisions", default=None)


@contextmanager
def deciding(choices: list[Any], repeats: bool = False) -> Iterator[None]:
    """Decisions are added to `choices` or, if it `repeats`, taken from there in turn."""
    token = _record.set((choices, repeats))
    try:
        yield
    finally:
        _record.reset(token)


def decision(choose: Callable[Arguments, Choice]) -> Callable[Arguments, Choice]:
    """Marks a method whose result depends on the weights, and settles which targets a loss has."""

    @wraps(choose)
    def decide(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Choice:
        if (record := _record.get()) is None:
            return choose(*arguments, **keywords)
        choices, repeats = record
        if repeats:
            return choices.pop(0)
        with deciding([]):  # those that it makes on the way will not be asked for again
            choices.append(choose(*arguments, **keywords))
        return choices[-1]

    return decide
