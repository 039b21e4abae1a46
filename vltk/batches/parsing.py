"""A caption's scene graph: read from text, or made by rules from spaCy's dependency parse."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from vltk.errors import UsageError
from vltk.sources.gather import SCENE_GRAPH

ENGLISH = "en_core_web_sm"

Node = tuple[str, ...]  # (object,), (object, attribute) or (subject, relation, object)
Graph = tuple[Node, ...]

NOUNS, MODIFIERS = ("NOUN", "PROPN"), ("amod", "nummod")
PREPOSITIONS = ("prep", "agent", "dative")
SIDES = ("front", "back", "top", "bottom", "left", "right", "side", "middle")  # as in "in front of"


def read_graph(text: str) -> Graph:
    """From `(dog), (dog, brown), (dog, runs on, grass)`. `(dog, is, brown)` is an attribute too."""
    nodes = [tuple(map(str.strip, inside.split(","))) for inside in re.findall(r"\(([^()]*)\)", text)]
    if re.sub(r"\([^()]*\)|[\s,;]", "", text) or any(len(node) > 3 or not all(node) for node in nodes):
        raise UsageError(
            f"The column {SCENE_GRAPH} holds {text[:80]!r}, which is not a scene graph: "
            "write it as (dog), (dog, brown), (dog, runs on, grass)."
        )
    return _completed([node[::2] if len(node) == 3 and node[1] == "is" else node for node in nodes])


def parse_captions(captions: Sequence[str], parser: str = ENGLISH) -> list[Graph]:
    return [_completed(list(_nodes(parsed))) for parsed in load_parser(parser).pipe(captions)]


@cache
def load_parser(name: str) -> Any:
    cure = f"or give the graphs in a column, with `vltk fetch --save-additional-columns {SCENE_GRAPH}`"
    try:
        import spacy
    except ImportError:
        raise UsageError(f"Parsing captions needs spaCy: install vltk's `parser` extra, {cure}.") from None
    try:
        pipeline = spacy.load(name, exclude=["ner", "lemmatizer", "senter"])
    except OSError:
        raise UsageError(
            f"The caption parser {name} is not installed: run `python -m spacy download {name}`, {cure}."
        ) from None
    if not pipeline.has_pipe("parser"):
        raise UsageError(f"The spaCy pipeline {name} has no dependency parser: choose another, {cure}.")
    return pipeline


def _completed(nodes: list[Node]) -> Graph:
    """Once each, and with a node for every object that another one names."""
    objects = [(name,) for node in nodes for name in node[::2]]
    return tuple(dict.fromkeys([*objects, *nodes]))


def _nodes(parsed: Any) -> Iterator[Node]:
    for word in parsed:
        if _is_object(word):
            yield (_name(word),)
            for modifier in _children(word, *MODIFIERS):
                yield _name(word), modifier.text
            yield from _relations(word, word)
        elif word.pos_ in ("VERB", "AUX"):
            for subject in filter(_is_object, _subjects(word)):
                yield from _relations(subject, word)
                for target in filter(_is_object, _children(word, "dobj")):
                    yield _name(subject), word.text, _name(target)
                for quality in _children(word, "acomp"):
                    yield _name(subject), quality.text


def _relations(subject: Any, head: Any) -> Iterator[Node]:
    """Those of the prepositions that hang on `head`, which is the subject or its verb."""
    for preposition in _children(head, *PREPOSITIONS):
        first = head.i if head.pos_ == "VERB" and head.i + 1 == preposition.i else preposition.i
        for target in _children(preposition, "pobj"):
            last, targets = preposition, [target]
            if of := _of_a_side(target):
                last, targets = of, _children(of, "pobj")
            for one in filter(_is_object, targets):
                yield _name(subject), head.doc[first : last.i + 1].text, _name(one)


def _subjects(verb: Any) -> list[Any]:
    if verb.dep_ in ("acl", "relcl"):
        return [verb.head]
    own = _children(verb, "nsubj", "nsubjpass")
    return own or (_subjects(verb.head) if verb.dep_ in ("conj", "advcl", "xcomp") else [])


def _children(word: Any, *roles: str) -> list[Any]:
    """With the nouns and adjectives that "and" joins to them."""
    found = [child for child in word.children if child.dep_ in roles]
    return [*found, *(other for one in found for other in one.conjuncts if other.pos_ == one.pos_)]


def _of_a_side(word: Any) -> Any:
    return next((child for child in word.rights if child.lower_ == "of" and word.lower_ in SIDES), None)


def _is_object(word: Any) -> bool:
    return word.pos_ in NOUNS and word.dep_ not in ("compound", *MODIFIERS) and not _of_a_side(word)


def _name(noun: Any) -> str:
    first = noun.i
    while first and noun.doc[first - 1].dep_ == "compound" and first <= noun.doc[first - 1].head.i <= noun.i:
        first -= 1
    return noun.doc[first : noun.i + 1].text
