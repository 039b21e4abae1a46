"""What `shapes` asks about a scene, for each task. The words of an example never give its answer away."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import permutations, product
from typing import Any

from vltk.sources.scenes import COLOURS, GRID, KINDS, PLACES, Scene, Shape

Examples = Iterator[dict[str, Any]]

ANNOTATORS = 10  # as in VQA, whose accuracy counts how many agree
CHOICES = 4
CORNERS = {"circle": 0, "triangle": 3, "square": 4, "star": 10, "cross": 12}
UNSEEN = ("heavy", "sticky", "famous", "borrowed")  # which no picture can confirm or deny
NONSENSE = list(map("".join, product("bdfgkmptvz", "aeiou", "bdfgkmptvz", "aiou")))
WORD_SIDES = (0.07, 0.03)  # half of an OCR box's width and height
ITALIAN_KINDS = {
    "circle": "un cerchio",
    "square": "un quadrato",
    "triangle": "un triangolo",
    "star": "una stella",
    "cross": "una croce",
}
ITALIAN_COLOURS = {  # after "un", and after "una"
    "red": ("rosso", "rossa"),
    "orange": ("arancione", "arancione"),
    "yellow": ("giallo", "gialla"),
    "green": ("verde", "verde"),
    "blue": ("blu", "blu"),
    "purple": ("viola", "viola"),
    "pink": ("rosa", "rosa"),
    "black": ("nero", "nera"),
}


def examples_of(name: str, scene: Scene, earlier: Sequence[tuple[str, Scene]]) -> list[tuple[str, Any]]:
    """Each with its table's name. `earlier` are the scenes just before it in its split, with their names."""
    asker = Asker(name, scene)
    tables = {
        "vqa": asker.questions(),
        "gqa": asker.linked_questions(),
        "nlvr2": asker.pair_statements(earlier),
        "entailment": asker.hypotheses(),
        "vcr": asker.reasoned_choices(),
        "choices": asker.choices(),
        "referring": asker.expressions(),
        "phrases": asker.phrases(),
        "dialogues": asker.dialogue(),
        "relationships": asker.relationships(),
        "translations": asker.translations(),
        "classification": asker.commonest_kind(),
        "glue": asker.sentence_pairs(),
        "foils": asker.foils(),
        "scene_text": asker.scene_text(),
    }
    return [(table, example) for table, examples in tables.items() for example in examples]


class Asker:
    def __init__(self, name: str, scene: Scene) -> None:
        self.name, self.shapes, self.rng = name, scene.shapes, random.Random(f"{name} tasks")
        self.kinds = Counter(shape.kind for shape in scene.shapes)
        self.known_by_kind = [shape for shape in scene.shapes if self.kinds[shape.kind] == 1]
        self.absent_colours = [colour for colour in COLOURS if colour not in scene.colours]
        self.boxes = [shape.box for shape in scene.shapes]

    def questions(self) -> Examples:
        def asked(question: str, answer: str, kind: str = "other") -> dict[str, Any]:
            types = {"question_type": " ".join(question.split()[:2]), "answer_type": kind}
            return {"question": question, "answers": [answer] * ANNOTATORS, **types}

        for shape in self.shapes:
            yield asked(f"what shape is the {shape.colour} one?", shape.kind)
        for shape in self.known_by_kind:
            yield asked(f"what colour is the {shape.kind}?", shape.colour)
        answer, colour = self.rng.choice([("yes", self._any().colour), ("no", self._absent_colour())])
        yield asked(f"is there anything {colour}?", answer, "yes/no")
        yield asked("how many shapes are there?", str(len(self.shapes)), "number")

    def linked_questions(self) -> Examples:
        """A shape's kind, and a question whose answer follows from it."""
        for shape in self.shapes:
            query, check = (f"{self.name}-{shape.colour}-{kind}" for kind in ("query", "verify"))
            yield {
                "id": query,
                "question": f"which shape is {shape.colour}?",
                "answers": [shape.kind],
                "question_type": "shapeQuery",
                "answer_type": "query",
                "group": "shape",
                "entailed": [check],
                "subset": "balanced",
            }
            answer, kind = self.rng.choice([("yes", shape.kind), ("no", self._other(KINDS, shape.kind))])
            yield {
                "id": check,
                "question": f"is the {shape.colour} shape a {kind}?",
                "answers": [answer],
                "question_type": "shapeVerify",
                "answer_type": "verify",
                "entailed": [],
                "subset": "balanced",
            }

    def pair_statements(self, earlier: Sequence[tuple[str, Scene]]) -> Examples:
        """Each sentence goes with two pairs, and is true of one. This scene is the other half of both."""
        for (shown, scene), (instead, other) in permutations(earlier, 2):
            own = [
                s for s in scene.shapes if s.colour in self.absent_colours and s.colour not in other.colours
            ]
            if not own:
                continue
            side, order = self.rng.choice([("left", 1), ("right", -1)])
            said = {"sentence": f"the {side} picture has {self.rng.choice(own).phrase()}", "is_last": True}
            for label, name in (("True", shown), ("False", instead)):
                media = [name, self.name][::order]
                yield said | {"media": media, "label": label, "group": f"{self.name}-{shown}"}

    def hypotheses(self) -> Examples:
        for label, more in (("entailment", ""), ("neutral", f", and it is {self.rng.choice(UNSEEN)}")):
            shape = self._any()
            yield {"sentence": f"there is {shape.phrase()}{more}", "label": label}
            yield {"sentence": f"there is {self._recoloured(shape).phrase()}{more}", "label": "contradiction"}

    def reasoned_choices(self) -> Examples:
        for shape in self.known_by_kind:
            at = self.shapes.index(shape)
            colours, answer = self._among(list(COLOURS), shape.colour)
            places, rationale = self._among(PLACES, shape.place)
            yield {
                "question": f"what colour is [{at}] ?",
                "choices": [f"[{at}] is {colour}" for colour in colours],
                "answer": answer,
                "rationales": [f"[{at}] is the one {place}" for place in places],
                "rationale": rationale,
                "boxes": self.boxes,
                "labels": [one.kind for one in self.shapes],
            }

    def choices(self) -> Examples:
        shape = self._any()
        kinds, answer = self._among(KINDS, shape.kind)
        question = f"what shape is the {shape.colour} one?"
        yield {"question": question, "choices": kinds, "answer": answer, "question_type": "shape"}
        shape = self._any()
        colours, answer = self._among([*self.absent_colours, shape.colour], shape.colour)
        question = f"which {shape.kind} is there?"
        choices = [f"the {colour} {shape.kind}" for colour in colours]
        yield {"question": question, "choices": choices, "answer": answer, "question_type": "colour"}

    def expressions(self) -> Examples:
        for at, shape in enumerate(self.shapes if len(self.shapes) > 1 else ()):
            ways = [f"{shape.colour} one", f"{shape.colour} {shape.kind}"]
            way = self.rng.choice(ways + [shape.kind] * (shape in self.known_by_kind))
            yield {"text": f"the {way}", "boxes": self.boxes, "target": at}

    def phrases(self) -> Examples:
        shapes = self.rng.sample(self.shapes, len(self.shapes))
        sentence = " and ".join(shape.phrase() for shape in shapes)
        for shape in shapes:
            start = sentence.index(phrase := shape.phrase())
            span = {"start": start, "end": start + len(phrase)}
            yield {"sentence": sentence, **span, "types": [shape.kind], "boxes": [shape.box]}

    def dialogue(self) -> Examples:
        """Only the caption says what "it" is. Each answer has a hesitant twin, which is half as relevant."""
        shape = self._any()
        rounds: list[tuple[str, Sequence[str], str]] = [
            ("what shape is it?", [f"a {kind}" for kind in KINDS], f"a {shape.kind}"),
            ("where is it?", PLACES, shape.place),
        ]
        if others := [other for other in self.known_by_kind if other != shape]:
            colours = [colour for colour in COLOURS if colour != shape.colour]
            rounds.append((f"what colour is the {others[0].kind}?", colours, others[0].colour))
        options = []
        for _, answers, answer in rounds:
            sure, _ = self._among(answers, answer)
            options.append(self.rng.sample([*sure, *(f"{one}, i think" for one in sure)], 2 * CHOICES))
        answers, judged = [answer for *_, answer in rounds], self.rng.randrange(len(rounds))
        relevance = {answers[judged]: 1.0, f"{answers[judged]}, i think": 0.5}
        yield {
            "caption": f"something is {shape.colour}",
            "questions": [question for question, *_ in rounds],
            "answers": answers,
            "options": options,
            "true_options": [own.index(answer) for own, answer in zip(options, answers, strict=True)],
            "relevance_round": judged + 1,
            "relevance": [relevance.get(option, 0.0) for option in options[judged]],
        }

    def relationships(self) -> Examples:
        """The boxes are given, so a predicate of place would not need the picture."""
        if not (pairs := list(permutations(range(len(self.shapes)), 2))):
            return
        gaps = [CORNERS[self.shapes[a].kind] - CORNERS[self.shapes[b].kind] for a, b in pairs]
        yield {
            "boxes": self.boxes,
            "labels": [f"{shape.colour} shape" for shape in self.shapes],
            "subjects": [subject for subject, _ in pairs],
            "predicates": [
                f"has {'more' if gap > 0 else 'fewer'} corners than" if gap else "matches" for gap in gaps
            ],
            "objects": [target for _, target in pairs],
        }

    def translations(self) -> Examples:
        """The translation names the kind, and its gender decides the words around it."""
        for shape in self.shapes:
            thing = ITALIAN_KINDS[shape.kind]
            colour = ITALIAN_COLOURS[shape.colour][thing.startswith("una")]
            text = f"i see something {shape.colour}"
            yield {"text": text, "language": "it", "translation": f"vedo {thing} {colour}"}

    def commonest_kind(self) -> Examples:
        [(kind, count)] = self.kinds.most_common(1)
        if 2 * count > len(self.shapes):
            yield {"label": kind}

    def sentence_pairs(self) -> Examples:
        """These need no picture."""
        premise = " and ".join(shape.phrase() for shape in self.shapes)
        for label, colour in (("entailment", self._any().colour), ("not_entailment", self._absent_colour())):
            yield {"sentence1": premise, "sentence2": f"something is {colour}", "label": label}

    def foils(self) -> Examples:
        """A foil is as likely a caption of some other scene."""
        caption = " and ".join(shape.phrase() for shape in self.shapes)
        first, second = self._any(), self._any()
        for subset, shape, foil in (
            ("colour", first, self._recoloured(first)),
            ("shape", second, second.but(kind=self._other(KINDS, second.kind))),
        ):
            yield {
                "caption": caption,
                "foil": caption.replace(shape.phrase(), foil.phrase()),
                "subset": subset,
            }

    def scene_text(self) -> Examples:
        """What an OCR would report if a word were on each shape, and one in an empty place. None is drawn."""
        taken = [shape.place for shape in self.shapes]
        row, column = divmod(self.rng.choice([at for at, one in enumerate(PLACES) if one not in taken]), GRID)
        centres = [
            *((shape.x, shape.y) for shape in self.shapes),
            ((column + 0.5) / GRID, (row + 0.5) / GRID),
        ]
        words, (across, down) = self.rng.sample(NONSENSE, len(centres)), WORD_SIDES
        boxes = [[x - across, y - down, x + across, y + down] for x, y in centres]
        order = self.rng.sample(range(len(words)), len(words))
        read = {"words": [words[at] for at in order], "boxes": [boxes[at] for at in order]}
        for shape, word in zip(self.shapes, words, strict=False):
            question, answer = self.rng.choice(
                [
                    (f"what is written on the {shape.colour} one?", word),
                    (f"which shape is {shape.colour}, and what is on it?", f"{shape.kind} {word}"),
                ]
            )
            yield {"question": question, "answers": [answer] * ANNOTATORS, **read}

    def _any(self) -> Shape:
        return self.rng.choice(self.shapes)

    def _absent_colour(self) -> str:
        return self.rng.choice(self.absent_colours)

    def _recoloured(self, shape: Shape) -> Shape:
        return shape.but(colour=self._absent_colour())

    def _other(self, words: Sequence[str], word: str) -> str:
        return self.rng.choice([other for other in words if other != word])

    def _among(self, words: Sequence[str], answer: str) -> tuple[list[str], int]:
        """Some of the words, and the answer's place among them."""
        choices = self.rng.sample([word for word in words if word != answer], CHOICES - 1)
        choices.insert(at := self.rng.randrange(CHOICES), answer)
        return choices, at
