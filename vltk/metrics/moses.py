"""A sentence's words as Multi30k's `lc.norm.tok` files have them: lower case, and split as Moses splits."""

import re

PLAIN_FORMS = str.maketrans(
    dict.fromkeys("„“”«»", '"')
    | dict.fromkeys("`\xb4\u2018\u2019\u201a", "'")
    | {"\u2013": "-", "—": " - ", "…": "..."}
)
LETTER = r"[^\W\d_]"
APOSTROPHES = {"en": " '", "fr": "' ", "it": "' "}  # between letters. In other languages it stands alone


def moses_words(text: str, language: str | None) -> list[str]:
    text = re.sub(r"([^\w\s.',-]|_|\.{2,}|(?<!\d),|,(?!\d))", r" \1 ", text.lower().translate(PLAIN_FORMS))
    inner = APOSTROPHES.get(language or "", " ' ")
    text = re.sub(rf"(?<={LETTER})(')(?={LETTER})|'", lambda found: inner if found[1] else " ' ", text)
    # Moses takes a period before a word in lower case, or in a word with another, for an abbreviation's.
    return re.sub(rf"(?<!\S)([^\s.]+|[\d.]*\d)\.(?!\S)(?!\s+{LETTER})", r"\1 .", text).split()
