"""The columns of each kind of task's table, after `id`, `media` and `split`. Any that is not given is null.

Every column named `boxes` holds x0, y0, x1, y1 in 0..1. Outside the table `boxes`, other columns point into
it by position, so a box that is cropped away keeps its place there. Times are seconds from the start
of the stored video, and spans are half-open.
"""

from collections.abc import Collection

import pyarrow as pa

TEXT, TEXTS, NUMBER = pa.string(), pa.list_(pa.string()), pa.int32()
BOXES = pa.list_(pa.list_(pa.float32()))
SECONDS = pa.float64()
SPAN = [("start", SECONDS), ("end", SECONDS)]

TABLES: dict[str, list[tuple[str, pa.DataType]]] = {
    "captions": [("caption", TEXT)],
    "qa": [
        ("question", TEXT),
        ("answers", TEXTS),  # one for each annotator; none where they are secret
        ("question_type", TEXT),
        ("answer_type", TEXT),  # in GQA, the structural type
        ("group", TEXT),  # GQA's global group, for its distribution score
        ("entailed", TEXTS),  # the ids of the questions whose answers follow from this one's
        ("subset", TEXT),  # "test-dev" in VQA; "balanced" in GQA
    ],
    "boxes": [("boxes", BOXES), ("labels", TEXTS), ("attributes", TEXTS)],
    "choices": [  # "[2]" in a text means boxes[2]
        ("question", TEXT),
        ("choices", TEXTS),
        ("answer", NUMBER),
        ("rationales", TEXTS),
        ("rationale", NUMBER),
        ("question_type", TEXT),
        ("boxes", BOXES),
        ("labels", TEXTS),
        *SPAN,  # of a video, where the answer is
    ],
    "statements": [("sentence", TEXT), ("label", TEXT), ("group", TEXT)],  # consistency is by group
    "referring": [("text", TEXT), ("boxes", BOXES), ("labels", TEXTS), ("target", NUMBER)],
    "phrases": [  # sentence[start:end] is the phrase, and all the boxes show it
        ("sentence", TEXT),
        ("start", NUMBER),
        ("end", NUMBER),
        ("types", TEXTS),
        ("boxes", BOXES),
    ],
    "dialogues": [  # each list but the last three has an entry for each round
        ("caption", TEXT),
        ("summary", TEXT),
        ("questions", TEXTS),
        ("answers", TEXTS),
        ("options", pa.list_(TEXTS)),
        ("true_options", pa.list_(NUMBER)),
        ("relevance_round", NUMBER),  # from 1
        ("status", TEXT),
        ("target", NUMBER),
        ("relevance", pa.list_(pa.float32())),  # of each option in that round
        ("boxes", BOXES),
        ("labels", TEXTS),
    ],
    "translations": [("text", TEXT), ("language", TEXT), ("translation", TEXT)],  # from English
    "text": [("text", TEXT)],
    "subtitles": [("text", TEXT), *SPAN],
    "moments": [("text", TEXT), *SPAN, ("type", TEXT)],  # TVR's: v (seen), t (said) or vt
    "steps": [  # a row is a video, in which labels[steps[n]] lasts from starts[n] to ends[n]
        ("task", TEXT),
        ("labels", TEXTS),  # in CrossTask, all the task's steps in their order
        ("label_ids", pa.list_(NUMBER)),  # where the dataset numbers its labels across tasks
        ("steps", pa.list_(NUMBER)),
        ("starts", pa.list_(SECONDS)),
        ("ends", pa.list_(SECONDS)),
    ],
    "sentiment": [("text", TEXT), ("score", pa.float32())],
    "relationships": [  # a row is an image, in which boxes[subjects[n]] predicates[n] boxes[objects[n]]
        ("boxes", BOXES),
        ("labels", TEXTS),
        ("subjects", pa.list_(NUMBER)),
        ("predicates", TEXTS),
        ("objects", pa.list_(NUMBER)),
    ],
    "scene_text": [("question", TEXT), ("answers", TEXTS), ("words", TEXTS), ("boxes", BOXES)],  # an OCR's
    "paths": [  # a row has its whole building: `media` are its viewpoints, of which the first is the start
        ("instruction", TEXT),
        ("scan", TEXT),  # the building's name
        ("heading", pa.float32()),  # at the start, in radians
        ("path", TEXTS),  # from the start to the goal
        ("viewpoints", TEXTS),
        ("positions", pa.list_(pa.list_(pa.float64()))),  # x, y, z in metres
        ("links", pa.list_(pa.list_(NUMBER))),  # each viewpoint's neighbours, by number
    ],
    "classification": [("label", TEXT)],
    "glue": [
        ("sentence1", TEXT),
        ("sentence2", TEXT),
        ("label", TEXT),  # a similarity is its number
        ("subset", TEXT),  # which of GLUE's tasks it is: "cola", "sst2", ...
    ],
    "foils": [("caption", TEXT), ("foil", TEXT), ("subset", TEXT)],  # the foil describes any second image
}
# A dataset that serves two tasks of one kind has a table named after each. `pretrain` reads none of these.
KINDS = {"vqa": "qa", "gqa": "qa", "nlvr2": "statements", "entailment": "statements", "vcr": "choices"}


def columns_of(table: str) -> list[tuple[str, pa.DataType]]:
    return TABLES[KINDS.get(table, table)]


def table_for(task: str, kind: str, tables: Collection[str]) -> str:
    """Which of a dataset's tables a task reads: that of its own name if there is one, or else its kind's."""
    return task if task in tables else kind
