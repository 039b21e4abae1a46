"""The `shapes-video` dataset: three shapes take turns to move or to change size.

Any order of the turns, with any of them played backwards, is as likely as any other and has the same frames.
So only the order of the frames tells which way a shape went.
"""

import io
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image, ImageDraw

from vltk.sources.scenes import COLOURS, KINDS
from vltk.sources.shapes import OUTLINES
from vltk.sources.source import Listing, Obtain, Request, Row, Source

DEFAULT_VIDEOS = 1000
SIDE, OVERSAMPLING, SECONDS = 96, 2, 12
RATE = 5  # odd, so that the middle frame of each second is the same one played backwards
SOUND_RATE = 8000
TURNS, TURN_SECONDS = 3, (2, 3, 4)
# What each change is called, forwards and backwards, and what it adds to x, y and the radius.
CHANGES = {
    ("move right", "move left"): (0.45, 0, 0),
    ("move down", "move up"): (0, 0.45, 0),
    ("grow", "shrink"): (0, 0, 0.18),
}
ACTIONS = [action for pair in CHANGES for action in pair]
PITCHES = {"low": 220, "middle": 500, "high": 1100}
NAMES = ("alice", "ben", "carl", "diana", "emma", "frank", "grace", "henry")

Example = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class Turn:
    kind: str
    colour: str
    name: str  # only the subtitles tell it
    change: tuple[str, str]
    is_backwards: bool
    middle: tuple[float, float, float]  # x, y and radius half-way through, in 0..1
    start: int
    seconds: int

    @property
    def end(self) -> int:
        return self.start + self.seconds

    @property
    def action(self) -> str:
        return self.change[self.is_backwards]

    @property
    def shape(self) -> str:
        return f"{self.colour} {self.kind}"

    def told(self, article: str = "the", *, truly: bool = True) -> str:
        verb, *way = self.change[self.is_backwards == truly].split()
        article += "n" * (article == "a" and self.colour[0] in "aeiou")
        return " ".join([article, self.shape, f"{verb}s", *way])


@dataclass(frozen=True)
class Film:
    turns: tuple[Turn, ...]  # in order of time, and no two of one colour
    background: int
    pitch: str


def source(request: Request) -> Source:
    seed = request.seed or 0

    def rows(split: str) -> Iterator[Row]:
        names = (f"{seed}-{split}-{number}" for number in itertools.count())
        return (annotated(name, make_film(name)) for name in names)

    def open_(limit: int | None, obtain: Obtain) -> Listing:
        return Listing(dict.fromkeys(("train", "val"), limit or DEFAULT_VIDEOS), rows, _mp4, media="video")

    identity = request.identity("shapes-video", "seed") | {"source": "shapes-video", "seed": seed}
    return Source("shapes-video", identity, open_, default_limit=DEFAULT_VIDEOS, media="video")


def make_film(name: str) -> Film:
    """The film is a function of its name alone."""
    rng = random.Random(f"{name} film")
    lengths = rng.choices(TURN_SECONDS, k=TURNS)
    waits = sorted(rng.choices(range(SECONDS - sum(lengths) + 1), k=TURNS))  # empty seconds before each
    turns = tuple(
        Turn(
            rng.choice(KINDS),
            colour,
            called,
            rng.choice(list(CHANGES)),
            rng.random() < 0.5,
            (rng.uniform(0.4, 0.6), rng.uniform(0.4, 0.6), rng.uniform(0.14, 0.17)),
            waits[at] + sum(lengths[:at]),
            lengths[at],
        )
        for at, (colour, called) in enumerate(
            zip(rng.sample(list(COLOURS), TURNS), rng.sample(NAMES, TURNS), strict=True)
        )
    )
    return Film(turns, rng.randint(215, 245), rng.choice(list(PITCHES)))


def annotated(name: str, film: Film) -> Row:
    """What is asked, and in which words, does not depend on the order of the turns or on their direction."""
    rng, turns = random.Random(f"{name} words"), film.turns
    first, second, third = (turn.told("a") for turn in turns)
    captions = [
        f"{first}, then {second}, then {third}",
        f"first {first}, next {second}, and at last {third}",
        f"{second} after {first} and before {third}",
    ]
    steps = {
        "task": "shapes",
        "labels": ACTIONS,
        "label_ids": list(range(len(ACTIONS))),
        "steps": [ACTIONS.index(turn.action) for turn in turns],
        "starts": [turn.start for turn in turns],
        "ends": [turn.end for turn in turns],
    }
    asked = rng.sample(sorted(turns, key=lambda turn: turn.colour), TURNS)
    examples = [
        *_questions(film, asked),
        *_choices_and_statements(asked, rng),
        *(("moments", {"text": turn.told(), "start": turn.start, "end": turn.end}) for turn in turns),
        ("steps", steps),
        ("sentiment", {"score": sum(-1 if turn.is_backwards else 1 for turn in turns)}),
    ]
    subtitles = [(turn.start, turn.end, f"here comes {turn.name}, the {turn.shape}") for turn in turns]
    return Row(name, captions=captions, examples=examples, subtitles=subtitles)


def _questions(film: Film, asked: list[Turn]) -> Iterator[Example]:
    one, other, last = asked
    questions = [
        *(("direction", f"what does the {turn.shape} do?", turn.action) for turn in asked),
        ("order", "what colour is the first shape?", film.turns[0].colour),
        ("order", "what colour is the last shape?", film.turns[-1].colour),
        ("order", f"is the {one.shape} before the {other.shape}?", ("no", "yes")[one.start < other.start]),
        ("appearance", f"which shape is {last.colour}?", last.kind),
        ("subtitles", f"what is the {other.shape} called?", other.name),
        ("sound", "what is the pitch of the sound?", film.pitch),
    ]
    for kind, question, answer in questions:
        yield "qa", {"question": question, "answers": [answer], "question_type": kind}


def _choices_and_statements(asked: list[Turn], rng: random.Random) -> Iterator[Example]:
    turn, other, _ = asked
    choices = rng.sample(ACTIONS, len(ACTIONS))
    question = {"question": f"what does the {turn.shape} do?", "question_type": "direction"}
    when = {"start": turn.start, "end": turn.end}
    yield "choices", question | when | {"choices": choices, "answer": choices.index(turn.action)}
    for truly in sorted((True, False), key=lambda truly: other.told(truly=truly)):
        yield "statements", {"sentence": other.told(truly=truly), "label": str(truly).lower()}


def frames_of(film: Film) -> np.ndarray:
    """uint8 [frames, SIDE, SIDE, 3]"""
    frames, side = np.full((SECONDS * RATE, SIDE, SIDE, 3), film.background, np.uint8), SIDE * OVERSAMPLING
    for turn in film.turns:
        shares = np.linspace(-0.5, 0.5, turn.seconds * RATE)[:: -1 if turn.is_backwards else 1]
        for at, (x, y, radius) in enumerate(turn.middle + np.outer(shares, CHANGES[turn.change])):
            image = Image.new("RGB", (side, side), (film.background,) * 3)
            points = (OUTLINES[turn.kind] * radius + (x, y)) * side
            ImageDraw.Draw(image).polygon(points.ravel().tolist(), fill=COLOURS[turn.colour])
            frames[turn.start * RATE + at] = np.asarray(image.reduce(OVERSAMPLING))
    return frames


def sound_of(film: Film) -> np.ndarray:
    """float32 [1, samples]: a tone, for as long as a shape is on screen."""
    second = 0.4 * np.sin(2 * np.pi * PITCHES[film.pitch] * np.arange(SOUND_RATE) / SOUND_RATE)
    sound = np.zeros((SECONDS, SOUND_RATE), np.float32)
    for turn in film.turns:
        sound[turn.start : turn.end] = second
    return sound.reshape(1, -1)


def encode(film: Film) -> bytes:
    file, converter = io.BytesIO(), VideoReformatter()
    with av.open(file, "w", "mp4") as container:
        # Each frame by itself at one quality, or the flaws of its encoding would tell which came before it.
        picture = container.add_stream("libx264", RATE, {"g": "1", "qp": "24", "preset": "ultrafast"})
        picture.width, picture.height, picture.thread_count = SIDE, SIDE, 1
        track = container.add_stream("aac", SOUND_RATE, {"aac_coder": "fast"}, layout="mono", bit_rate=12_000)
        for number, pixels in enumerate(frames_of(film)):
            frame = converter.reformat(av.VideoFrame.from_ndarray(pixels), format="yuv420p", threads=1)
            frame.pts = number
            container.mux(picture.encode(frame))
        sound = av.AudioFrame.from_ndarray(sound_of(film), "fltp", "mono")
        sound.sample_rate, sound.pts = SOUND_RATE, 0
        container.mux([*picture.encode(), *track.encode(sound), *track.encode()])
    return file.getvalue()


def _mp4(name: str) -> bytes:
    return encode(make_film(name))
