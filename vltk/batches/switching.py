"""Code-switching: some words of some captions give way to their translations (Ni et al., 2021)."""

import csv
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from unicodedata import normalize

import numpy as np

from vltk.batches.draws import Draws
from vltk.errors import UsageError
from vltk.sources.text import LONGEST_RECORD, MARK
from vltk.store.paths import as_path

WORDS = re.compile(r"(\w+(?:['-]\w+)*)")
NUMBER = re.compile(r"[-+.,\d]+")  # a count or a score, and no translation
SEPARATORS = "\t;,"  # a line with none has spaces


def read_dictionary(name: str) -> dict[str, list[str]]:
    """Each line has a word and one translation or more. A word may have several lines."""
    try:
        lines = normalize("NFC", as_path(name).read_text("utf-8").replace(MARK, "")).splitlines()
    except UnicodeDecodeError:
        raise UsageError(f"The dictionary {name} is not UTF-8: save it as that.") from None
    except OSError as error:
        raise UsageError(
            f"The dictionary {name} cannot be read ({error.strerror}): name another, or none."
        ) from None
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for number, line in enumerate(lines, 1):
        if not line.strip(f" {SEPARATORS}") or line.startswith("sep="):  # as Excel names its separator
            continue
        if not (cells := _cells(line.strip())):
            raise UsageError(
                f"Line {number} of the dictionary {name} is not a word and its translation: correct it."
            )
        word, *rest = cells
        found[word.casefold()] |= dict.fromkeys(one for one in rest if not NUMBER.fullmatch(one))
    return {word: list(translations) for word, translations in found.items()}


def _cells(line: str) -> list[str]:
    if "\0" in line or len(line) > LONGEST_RECORD:
        return []
    ways = [
        next(csv.reader([line], delimiter=one, skipinitialspace=True)) for one in SEPARATORS if one in line
    ]
    tidy = ([cell.strip() for cell in cells if cell.strip()] for cells in [*ways, line.split(None, 1)])
    return next((cells for cells in tidy if len(cells) > 1), [])


def dictionary_fingerprint(name: str) -> str:
    return sha256(repr(sorted(read_dictionary(name).items())).encode()).hexdigest()


@dataclass(frozen=True)
class Switcher:
    translations: Mapping[str, Sequence[str]]
    caption_share: float
    word_share: float  # in such a caption, of the words that have a translation

    def known_share(self, texts: Sequence[str]) -> float:
        known = [word.casefold() in self.translations for text in texts for word in _parts(text)[1::2]]
        return sum(known) / max(len(known), 1)

    def __call__(self, texts: Sequence[str], draws: Draws) -> list[str]:
        switched = list(texts)
        is_switched = draws.uniform("switch", np.arange(len(texts))) < self.caption_share
        for place in np.flatnonzero(is_switched).tolist():
            parts = _parts(texts[place])
            words = np.arange(1, len(parts), 2)
            for at, (lot, which) in zip(
                words, draws.uniform("switch word", place, words[:, None], [0, 1]), strict=True
            ):
                if lot < self.word_share and (offered := self.translations.get(parts[at].casefold())):
                    parts[at] = offered[int(which * len(offered))]
            switched[place] = "".join(parts)
        return switched


def _parts(text: str) -> list[str]:
    """Every second one is a word."""
    return WORDS.split(normalize("NFC", text))
