"""SRT and WebVTT subtitles: their cues, their place in a clip, and the video that they belong to."""

import html
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import NamedTuple, TypeVar

from vltk.errors import UsageError
from vltk.media.containers import VIDEO_SUFFIXES

SUBTITLE_SUFFIXES = frozenset({".srt", ".vtt"})
MOST_BYTES = 50_000_000
MOST_ROLLING_LINES = 20  # far more than a screen shows
TOUCHING_SECONDS = 0.05  # text that returns after a longer gap was said again
ENCODING_CURE = "save it as UTF-8, or name its encoding with --subtitle-encoding, such as cp1252 or utf-16"

TIME = r"(?:(\d{1,4}):)?(\d{1,2}):(\d{1,2})(?:[.,:](\d+))?"
TIMING = re.compile(rf"{TIME}\s*[-\u2013\u2014]+\s?>\s*{TIME}(?:\s.*)?")
MARKUP = re.compile(
    r"<rt>[^<]*</rt>|</?(?:[biuscv]|font|lang|ruby|span)(?:[\s.][^<>]*)?>|<\d[\d:.]*>|\{\\[^{}]*\}", re.I
)
VTT_ASIDE = re.compile(r"NOTE(\s.*)?|STYLE|REGION")
LANGUAGE = re.compile(r"[a-z]{2,3}([-_][a-z0-9]{2,8})*|english")
VARIANTS = frozenset({"forced", "sdh", "cc", "auto", "default"})  # as in talk.en.sdh.srt
ENGLISH = ("en", "eng", "english")

Name = TypeVar("Name", bound=PurePath)


class BadSubtitles(Exception):
    failure = "bad_subtitles"


class Cue(NamedTuple):
    start: float
    end: float
    text: str


def read_subtitles(data: bytes, encoding: str | None = None) -> list[Cue]:
    """The cues in order of time, as plain text, with each word of rolling captions given once."""
    if len(data) > MOST_BYTES:
        raise BadSubtitles(f"more than {MOST_BYTES:,} bytes")
    try:
        text = data.decode(encoding or "utf-8-sig")
    except UnicodeError:
        raise BadSubtitles(f"not {encoding or 'UTF-8'} text: {ENCODING_CURE}") from None
    except LookupError:
        raise UsageError(f"Unknown encoding {encoding!r}: try cp1252, latin-1 or utf-16.") from None
    if "\0" in text:  # as a download that was cut short leaves
        raise BadSubtitles(f"it holds NUL bytes, so it is damaged or UTF-16: {ENCODING_CURE}")
    lines = [line.strip() for line in text.replace("\ufeff", "").rstrip("\x1a").splitlines()]
    return _unrolled(sorted(_screens(lines), key=lambda screen: screen[0]))


def within(cues: Iterable[Cue], start: float, end: float) -> list[Cue]:
    """A clip's cues, on its own clock and cut to it.

    A cue that crosses a bound belongs to the clip if half of the cue is in it, or half of it in the cue.
    """
    kept = []
    for cue in cues:
        since, until = max(cue.start, start), min(cue.end, end)
        if cue.start < end and 2 * (until - since) >= min(cue.end - cue.start, end - start):
            kept.append(Cue(round(since - start, 3), round(until - start, 3), cue.text))
    return kept


def pair_subtitles(paths: Iterable[Name], language: str | None = None) -> dict[Name, Name]:
    """For each video among `paths` that has any, its subtitles: `talk.mp4` takes `talk.en.srt`.

    Of several, the one in `language` wins, then one that names no language, then English. A file in
    another language than the one asked for is never taken.
    """
    paths = sorted(paths)
    videos: dict[tuple[PurePath, str], list[Name]] = {}
    for path in paths:
        if path.suffix.lower() in VIDEO_SUFFIXES:
            for name in (path.stem, path.name):
                videos.setdefault((path.parent, name.casefold()), []).append(path)

    best: dict[Name, tuple[tuple[bool, int, int], Name]] = {}
    for path in paths:
        if path.suffix.lower() not in SUBTITLE_SUFFIXES:
            continue
        name, tags = path.stem.casefold(), list[str]()
        while (path.parent, name) not in videos and "." in name:
            name, _, tag = name.rpartition(".")
            tags.append(tag)
        if (rank := _language_rank([tag for tag in tags if tag not in VARIANTS], language)) is not None:
            order = ("forced" in tags, rank, len(path.stem))  # forced ones cover foreign speech only
            for video in videos.get((path.parent, name), ()):
                best[video] = min(best.get(video, (order, path)), (order, path))
    return {video: path for video, (_, path) in best.items()}


def _language_rank(tags: list[str], language: str | None) -> int | None:
    if not tags:
        return 2
    if len(tags) > 1 or not LANGUAGE.fullmatch(tags[0]):
        return None  # talk.part2.srt belongs to another video
    tag = tags[0].replace("_", "-")
    base = "en" if tag in ENGLISH else tag.partition("-")[0]
    if language:
        return {base: 1, tag: 0}.get(language.casefold().replace("_", "-"))
    return 3 if base == "en" else 4


def _screens(lines: list[str]) -> Iterator[tuple[float, float, list[str]]]:
    """Each cue's times and lines. Timing lines mark the cues, since blank ones are often missing."""
    first = next(filter(None, lines), "")
    is_vtt, timings = first.upper().startswith("WEBVTT"), {}
    for number, line in enumerate(lines):
        if timing := TIMING.fullmatch(line):
            timings[number] = timing.groups()
        elif re.match(r"-?\d+:\S*\s*-->", line):
            raise BadSubtitles(f"line {number + 1} has times that cannot be read ({line[:60]!r})")
    if first and not is_vtt and not timings:
        raise BadSubtitles(f"neither SRT nor WebVTT (it begins {first[:30]!r})")

    are_numbered = _follows_a_number(lines, min(timings, default=0))
    for (number, parts), following in zip(timings.items(), [*list(timings)[1:], None], strict=False):
        start, end, body = _seconds(*parts[:4]), _seconds(*parts[4:]), lines[number + 1 : following]
        if end < start:
            raise BadSubtitles(f"the cue on line {number + 1} ends before it starts")
        if is_vtt:  # a cue's name, and notes, come after a blank line
            is_named = following and body[-2:-1] == [""] and any(body[:-2])
            body = body[:-1] if is_named else body
            asides = (n for n, line in enumerate(body) if n and not body[n - 1] and VTT_ASIDE.fullmatch(line))
            body = body[: next(asides, None)]
        else:
            is_named = False
        is_numbered = bool(following) and not is_named and (are_numbered or body[-2:-1] == [""] != body[-1:])
        body = list(filter(None, body))
        if is_numbered and body and body[-1].isdigit():
            body.pop()
        if text := [words for line in body if (words := _plain(line))]:
            yield start, end, text


def _follows_a_number(lines: list[str], number: int) -> bool:
    return next(filter(None, reversed(lines[max(number - 3, 0) : number])), "").isdigit()


def _seconds(hours: str | None, minutes: str, seconds: str, fraction: str | None) -> float:
    return float(f"{3600 * int(hours or 0) + 60 * int(minutes) + int(seconds)}.{fraction or 0}")


def _plain(line: str) -> str:
    line = MARKUP.sub("", re.sub(r"<br\s*/?>|\\[Nh]", " ", line))
    return " ".join(re.sub(r"&#?\w+;", lambda entity: html.unescape(entity[0]), line).split())


def _unrolled(screens: Iterable[tuple[float, float, list[str]]]) -> list[Cue]:
    """Live and automatic captions show each line again as it scrolls up, or as it gains a word."""
    cues: list[Cue] = []
    before: list[str] = []
    for start, end, lines in screens:
        if cues and start > cues[-1].end + TOUCHING_SECONDS:
            before = []
        kept, new_words = _still_shown(before, lines)
        if kept and (new_words or kept == len(lines)):
            cues[-1] = Cue(cues[-1].start, max(end, cues[-1].end), cues[-1].text + new_words)
        if lines[kept:]:
            cues.append(Cue(start, end, " ".join(lines[kept:])))
        before = lines
    return cues


def _still_shown(before: list[str], lines: list[str]) -> tuple[int, str]:
    """How many of `lines` continue the screen before, and the words that the last of those has gained."""
    for count in range(min(len(before), len(lines), MOST_ROLLING_LINES), 0, -1):
        old, new = before[-1], lines[count - 1]
        has_grown = new.startswith(f"{old} ") and not old.endswith((".", "!", "?"))
        if before[-count:-1] == lines[: count - 1] and (new == old or has_grown):
            return count, new[len(old) :]
    return 0, ""
