import io
import itertools
from collections import Counter, defaultdict
from dataclasses import replace

import av
import numpy as np
import pytest

from tests.stages.test_fetch_videos import samples
from vltk.media.videos import Video
from vltk.sources.moving_shapes import PITCHES, annotated, encode, make_film
from vltk.sources.scenes import COLOURS
from vltk.stages.fetch import fetch
from vltk.store.artifact import Artifact


def seen(video, rate):
    with Video(video) as opened:
        return [frame.pixels for frame in opened.frames((np.arange(12 * rate) + 0.5) / rate)]


def rearranged(film):
    """Every order of its turns, with each played either way."""
    for order in itertools.permutations(film.turns):
        starts = itertools.accumulate((turn.seconds for turn in order), initial=0)
        moved = [replace(turn, start=start) for turn, start in zip(order, starts, strict=False)]
        for ways in itertools.product((False, True), repeat=3):
            yield replace(
                film, turns=tuple(replace(t, is_backwards=w) for t, w in zip(moved, ways, strict=True))
            )


def answers(name, film):
    examples = annotated(name, film).examples
    return {(e["question_type"], e["question"]): e["answers"][0] for table, e in examples if table == "qa"}


@pytest.mark.parametrize("rate", [1, 5])
def test_films_with_other_answers_decode_to_the_same_set_of_frames(rate):
    film = make_film("twin")
    sets = [
        Counter(frame.tobytes() for frame in seen(encode(f), rate)) for f in [film, *rearranged(film)][::6]
    ]
    assert len(sets[0]) > 6
    assert all(frames == sets[0] for frames in sets)


def test_over_one_set_of_frames_each_answer_about_order_is_as_common_as_the_others():
    for name in map(str, range(10)):
        found = defaultdict(Counter)
        for film in rearranged(make_film(name)):
            for question, answer in answers(name, film).items():
                found[question][answer] += 1
        for (kind, _), counts in found.items():
            shares = [[24, 24], [16, 16, 16]] if kind in ("direction", "order") else [[48]]
            assert list(counts.values()) in shares


def test_no_arrangement_is_drawn_more_often_than_another():
    films = [make_film(str(number)) for number in range(4800)]
    for feature in (lambda turn: turn.colour, lambda turn: turn.middle):
        drawn = Counter(
            (
                *np.argsort([sorted(map(feature, f.turns)).index(feature(t)) for t in f.turns]),
                *(t.is_backwards for t in f.turns),
            )
            for f in films
        )
        assert len(drawn) == 48
        assert sum((count - 100) ** 2 / 100 for count in drawn.values()) < 83  # chi-squared at 0.001


def test_the_tables_tell_what_the_stored_videos_show(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")
    path = fetch("shapes-video", limit=6, workers=1)
    dataset, stored = Artifact.open(path), samples(path)
    assert dataset.table_names() == sorted(
        ["captions", "qa", "choices", "statements", "subtitles", "moments", "steps", "sentiment"]
    )
    for row in stored:
        own = {
            name: [e for e in dataset.table(name).to_pylist() if e["media"] == [row["key"]]]
            for name in dataset.table_names()
        }
        frames, [steps] = np.array(seen(row["video"], 1), float), own["steps"]
        told = {example["question"]: example["answers"][0] for example in own["qa"]}
        busy = []
        for moment, cue, step in zip(own["moments"], own["subtitles"], steps["steps"], strict=True):
            _, colour, kind, *_ = moment["text"].split()
            busy += (seconds := range(int(moment["start"]), int(moment["end"])))
            first, last = (
                np.argwhere(abs(frames[at] - COLOURS[colour]).max(-1) < 40)
                for at in (seconds[0], seconds[-1])
            )
            down, right = last.mean(0) - first.mean(0)
            action = "grow" if len(last) > len(first) else "shrink"
            action = f"move {'down' if down > 0 else 'up'}" if abs(down) > 15 else action
            action = f"move {'right' if right > 0 else 'left'}" if abs(right) > 15 else action
            assert told[f"what does the {colour} {kind} do?"] == steps["labels"][step] == action
            assert action.replace("move", "moves") in moment["text"]
            assert (cue["start"], cue["end"]) == (moment["start"], moment["end"])
            assert cue["text"].endswith(f"{colour} {kind}")
        assert np.flatnonzero(np.ptp(frames, axis=(1, 2, 3)) > 40).tolist() == busy
        with av.open(io.BytesIO(row["video"])) as container:
            sound = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
        hertz = np.fft.rfftfreq(len(sound), 1 / 8000)[abs(np.fft.rfft(sound)).argmax()]
        assert hertz == pytest.approx(PITCHES[told["what is the pitch of the sound?"]], abs=2)
    again, other = (fetch("shapes-video", limit=1, seed=seed, output=tmp_path / str(seed)) for seed in (0, 1))
    assert samples(again)[0]["video"] == stored[0]["video"] != samples(other)[0]["video"]
