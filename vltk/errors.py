"""Errors meant for the user. Any other exception is a bug, and keeps its traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class VltkError(Exception):
    """The stage cannot go on. The message is a sentence with the cause and the cure."""

    exit_status = 1


class UsageError(VltkError):
    """The request itself is wrong."""

    exit_status = 2


def unknown(what: str, name: str, choices: Iterable[str]) -> UsageError:
    """The error for a name that is not among `choices`."""
    choices = list(choices)
    guess = "".join(f" (did you mean {match!r}?)" for match in get_close_matches(name.lower(), choices, n=1))
    return UsageError(f"Unknown {what} {name!r}{guess}: choose from {', '.join(choices)}.")


def is_out_of_memory(error: Exception) -> bool:
    """Torch's errors cannot be named without importing it."""
    return any(sign in str(error) for sign in ("out of memory", "can't allocate memory"))


@contextmanager
def if_out_of_memory(cure: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise VltkError(f"The device ran out of memory: {cure}.") from error


def cause_of(error: Exception) -> str:
    """Why a file could not be read, short enough to stand inside a sentence."""
    return f"it has no {error}" if type(error) is KeyError else " ".join(str(error).split())[:200]
