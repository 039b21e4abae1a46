"""A caption's Penn Treebank tokens, as COCO's scorer gets them from Stanford's tokeniser, version 3.4.1.

That tokeniser takes the longest match among its rules. So does this one, with the rules that captions need.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from itertools import chain

# COCO's scorer means to drop brackets too, but looks for them in upper case after lowering.
DROPPED = frozenset(["''", "'", "``", "`", ".", "?", "!", ",", ":", "-", "--", "...", ";"])
BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
SIGNS = BRACKETS | {
    "£": "#",
    "€": "$",
    "¢": "cents",
    "½": "1/2",
    "¼": "1/4",
    "¾": "3/4",
    "⅓": "1/3",
    "⅔": "2/3",
}
PLAIN_FORMS = str.maketrans(
    {"\u2019": "'", "\u2018": "`", "“": '"', "”": '"', "«": '"', "»": '"', "…": "...", "\xad": ""}
    | {"\u2013": "--", "—": "--", "\u200b": " ", "\ufeff": " "}
)
ENTITIES = {"&amp;": "&", "&quot;": '"', "&lt;": "<", "&gt;": ">", "&nbsp;": " "}
RUN_TOGETHER = {"cannot": 3, "gonna": 3, "gotta": 3, "wanna": 3, "lemme": 3, "gimme": 3}  # where to cut

ABBREVIATIONS = """
jan feb mar apr jun jul aug sep sept oct nov dec mon tue tues wed thu thurs fri ala ariz calif colo conn ct
dak fla ga ind kan kans ky md mich minn mo mont neb nev okla penn tenn va vt wis wisc wyo inc co cos corp pty
ptys ltd plc rt bancorp dept bhd assn univ intl sys tel est ext sq jr sr bros ph.d ed.d blvd rd esq etc al seq
bldg mr mrs ms dr drs prof profs sen sens rep reps atty attys lt col gen messrs gov govs adm rev maj sgt cpl
pvt mt capt st ste ave pres lieut hon brig cmdr comdr pfc spc supt supts det mme mlle vs alex wm jos cie cf
treas invt elec natl ft ph a.k.a
"""
CAPITALISED_ABBREVIATIONS = "az ark del ill la mass miss ore pa tex wash"
BEFORE_NUMBERS = re.compile(r"(?i)(?:ca|figs?|prop|nos?|art|pp|op)\.")
SENTENCE_STARTS = """
A About According Additionally After An As At But Earlier He Her Here However If In It Last Many More Mr. Ms.
Now Once One Other Our She Since So Some Such That The Their Then There These They This We What When While Yet
You
"""

LETTER, SIGN = r"(?:[^\W\d_¼½¾⅓⅔²³¹]|[\u0300-\u036f])", r"(?:[^\W_¼½¾⅓⅔²³¹])"
WORD = rf"{LETTER}(?:{LETTER}|\d)*(?:[.!?]{LETTER}(?:{LETTER}|\d)*)*"
PART = rf"(?:[dol]['`]{SIGN})?{SIGN}+"
THING = rf"{PART}(?:[-_\u2010\u2011]{PART})*"
HYPHENATED = r"[a-z0-9][a-z0-9.,]*(?:-(?:[a-z](?:\.[a-z])+\.|[a-z0-9]+))+"
SLASHED = r"[a-z0-9]+(?:-[a-z]+){0,2}"
JOINED_CAPITALS = r"(?-i:[A-Z]+(?:[+&][A-Z]+)+)"
CLITIC = r"'(?:[msd]|re|ve|ll)"


def _either(words: str) -> str:
    return "|".join(map(re.escape, sorted(words.split(), key=len, reverse=True)))


def _without_brackets(token: str) -> str:
    return token.replace("(", BRACKETS["("]).replace(")", BRACKETS[")"])


# The first group, where there is one, is the token. What follows it counts towards the length of the match.
RULES: list[tuple[str, Callable[[str], str]]] = [
    (r"</?[a-z][a-z0-9_:.-]*/?>", str),
    (rf"({WORD}){CLITIC}", str),
    (r"([a-z]*[a-mo-z])n['`]t", str),
    (WORD, str),
    (r"'n'|[ldj]'|dunkin'|somethin'|ol'|'em|'[2-9]0s|'till?|'cause|c'mon|e'er|s'mores|ev'ry|li'l|nat'l", str),
    (r"'n(?![a-z])|'\d\d$|o'o", str),
    (rf"(?-i:[A-HJ-XZn])['`]{LETTER}{{2,}}", str),
    (rf"{LETTER}+[aeiouy]['`](?-i:[aeiouA-Z]){LETTER}*", str),
    (rf"(y'){LETTER}", str),
    (r"""https?://[^"<>|()]+[^"<>|.!?(){},-]""", str),
    (r"""(?:[^"`'<>|.!?(){},$-_]+\.|[a-z]+\.)+(?:com|net|org|edu)/[^"<>|()]+[^"<>|.!?(){},-]""", str),
    (r"""www\.(?:[^"<>|.!?(){},]+\.)+[a-z]{2,4}""", str),
    (r"""[a-z0-9][^"<>|(){}]*@(?:[^"<>|(){}.]+\.)*[^"<>|(){}.]+""", str),
    (rf"@[a-z_]\w*|#{LETTER}+", str),
    (rf"({CLITIC})(?:[^a-z]|$)", str),
    (r"n['`]t(?![a-z])", lambda _: "n't"),
    (r"('t)(?:is|was)\b", str),
    (r"\d\d?[-/]\d\d?[-/]\d{2,4}", str),
    (r"[-+]?(?:\d*(?:[.:,]\d+)+|\d+)", str),
    (r"(?:\d{1,4}-)?\d{1,4}/\d{1,4}", str),
    (rf"{SLASHED}(?:\\?/{SLASHED}){{1,2}}", str),
    (r"(?-i:[A-Z]*)\$|#+|@+|_+|\*+|[?!]+|<<|>>|c\+\+|[cf]#", str),
    (
        rf"(?:{_either(ABBREVIATIONS)}|(?-i:(?=[A-Z]))(?:{_either(CAPITALISED_ABBREVIATIONS)})|(?-i:[Mm][ft]g))\.",
        str,
    ),
    (r"[a-z](?:\.[a-z])*\.", str),
    (rf"((?:{WORD}|{THING}|{HYPHENATED})\.)[,;:]", str),
    (HYPHENATED, str),
    (THING, str),
    (JOINED_CAPITALS, str),
    (r"""([<>]?[:;=][-o*']?(?-i:[()DPdpO\\{@|\[\]]))(?:[^a-z]|$)""", _without_brackets),
    (r"\.{3,}", lambda _: "..."),
    (r"-+", lambda dashes: "--" if 3 <= len(dashes) <= 4 else dashes),
    (r"\"|''|``", lambda _: "''"),
    (r"[\x00-\x1f\x7f\u200c-\u200f\ufe00-\ufe0f\U00010000-\U0010ffff]", lambda _: ""),
    (r".", lambda sign: SIGNS.get(sign, sign)),
]
LONGEST_CHUNK = 200  # some rules try every place to stop, which is slow in a long run without a space


@lru_cache(maxsize=1)
def _rules() -> list[tuple[re.Pattern[str], Callable[[str], str]]]:
    return [(re.compile(pattern, re.IGNORECASE), form) for pattern, form in RULES]


def caption_words(text: str) -> list[str]:
    """The tokens that the caption metrics compare: in lower case, and without punctuation."""
    if not text.isascii():
        text = text.translate(PLAIN_FORMS)
    for entity, character in ENTITIES.items() if "&" in text else ():
        text = text.replace(entity, character)
    chunks = text.split()
    if ". " in text:
        chunks = list(chain.from_iterable(map(_in_context, chunks, [*chunks[1:], ""])))
    return list(chain.from_iterable(map(_split, chunks)))


def _in_context(chunk: str, following: str) -> tuple[str, ...]:
    """Whether a period ends a sentence can depend on the next word."""
    if len(chunk) == 2 and chunk[1] == "." and following[:1].isupper():
        return tuple(chunk) if following.capitalize() in SENTENCE_STARTS.split() else (chunk,)
    # A word keeps its period before a comma, which is then dropped.
    return (f"{chunk},",) if following[:1].isdigit() and BEFORE_NUMBERS.fullmatch(chunk) else (chunk,)


@lru_cache(maxsize=1 << 17)
def _split(chunk: str) -> tuple[str, ...]:
    found, at = [], 0
    if chunk.isascii() and (word := chunk.removesuffix(",")).isalpha():
        found, at = [word], len(chunk)
    while at < len(chunk):
        matches = ((rule.match(chunk, at, at + LONGEST_CHUNK), form) for rule, form in _rules())
        match, form = max(((match, form) for match, form in matches if match), key=lambda each: each[0].end())
        token = match[match.lastindex or 0]
        found.append(form(token))
        at += len(token)
    cut = ((token, RUN_TOGETHER.get(token, 0)) for token in map(str.lower, found) if token not in DROPPED)
    return tuple(part for token, place in cut for part in (token[:place], token[place:]) if part)
