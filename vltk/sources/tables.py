"""The columns of each kind of task's table, after `id`, `media` and `split`. Any that is not given is null.

Every column named `boxes` holds x0, y0, x1, y1 in 0..1. Outside the table `boxes`, other columns point into
it by position, so a box that is cropped away keeps its place there.
"""

import pyarrow as pa

TEXT, TEXTS, NUMBER = pa.string(), pa.list_(pa.string()), pa.int32()
BOXES = pa.list_(pa.list_(pa.float32()))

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
}
