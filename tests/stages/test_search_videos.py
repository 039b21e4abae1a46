import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import vltk
from tests.numbered import write_numbered
from vltk.batches.examples import Examples
from vltk.batches.frames import frame_spans
from vltk.batches.raw_frames import RawFrames
from vltk.batches.subtitles import Subtitles
from vltk.batches.videos import Framing
from vltk.errors import VltkError
from vltk.stages.search_videos import ThinnedClips, lines_with

ON_CPU = {"workers": 1, "device": "cpu", "precision": "fp32"}
LINES = [
    "Über die Straße",
    "a résumé",
    "किताब",
    "कुत्ता बात",
    "각자",
    "가을",
    "がっこう",
    "かさ",
    "ΟΔΌΣ",
    "the end",
]


@pytest.fixture(scope="module")
def talk(tmp_path_factory):
    """Line n is said during second 2 n."""
    folder = tmp_path_factory.mktemp("talk")
    (folder / "files").mkdir()
    file = write_numbered(folder / "files" / "talk.mp4", range(100), rate=5, encoding="h264.mp4")
    cues = (f"00:{2 * n:06.3f} --> 00:{2 * n + 1:06.3f}\n{line}" for n, line in enumerate(LINES))
    file.with_suffix(".vtt").write_text("\n\n".join(["WEBVTT", *cues]) + "\n", "utf-8")
    dataset = vltk.fetch(file.parent, split="all", output=folder / "dataset", workers=1)
    return SimpleNamespace(file=file, dataset=vltk.Artifact.open(dataset))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    settings = {"width": 32, "text_width": 32, "layers": 1, "text_layers": 1, "image_size": 32}
    photos = vltk.fetch("shapes", limit=4, output=folder / "photos", workers=1)
    return vltk.pretrain(
        photos,
        arch="clip",
        size="tiny",
        steps=1,
        batch_size=2,
        settings=settings,
        output=folder / "model",
        **ON_CPU,
    )


@pytest.mark.parametrize(
    ("query", "line"),
    [
        *[(query, "Über die Straße") for query in ("über", "UBER", "strasse die")],
        *[(query, None) for query in ("ber", "re", "sume", "?", "कत")],
        ("resume", "a résumé"),
        ("किताब", "किताब"),
        ("가", "가을"),
        ("か", "かさ"),
        ("οδος", "ΟΔΌΣ"),
    ],
)
def test_a_word_is_found_whole_in_any_script(talk, query, line):
    [found] = lines_with(talk.dataset, [query], 10)
    assert [row["subtitle"] for row in found] == ([line] if line else [])


def test_subtitles_without_times_are_searched_and_read_in_their_order(talk, tmp_path):
    clip = {"split": "train", "sub": [["Hi.", [0, 1]], ["Bye.", [1, 2]]], "statement": [["Yes.", "No."]]}
    clips = {"a": clip | {"file": "a"}, "b": clip | {"file": "b", "sub": [["Alone.", [0, 1]]]}}
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "violin_annotation.json").write_text(json.dumps(clips))
    for name in clips:
        shutil.copy(talk.file, tmp_path / "own" / f"{name}.mp4")
    dataset = vltk.Artifact.open(vltk.fetch("violin", from_=tmp_path / "own", split="train", workers=1))
    [[found]] = lines_with(dataset, ["bye"], 10)
    assert (found["subtitle"], found["start"], found["end"]) == ("Bye.", 0, 20)

    said, spans = Subtitles([dataset]), Examples.read(dataset, dataset).spans()
    assert said.texts_of(np.arange(2)) == ["Hi.", "Bye.", "Alone."]
    assert spans.tolist() == [[0, 10], [10, 20], [0, 20]]
    assert said.during(0, np.array([[12, 15]]), but=None).tolist() == [1]
    assert said.during(0, None, but=spans[1]).tolist() == [0]  # a line that is the example is not also read


def test_a_judge_sees_no_more_frames_of_a_span_than_it_was_trained_on(talk):
    source = RawFrames([talk.dataset], Framing(max_frames=2), lambda pixels: pixels, 64, 32, workers=1)
    clips = ThinnedClips(source, np.array([0]), np.array([0, 0]), np.array([[0, 20.0], [7, 13]]))
    frames, spans = frame_spans(clips.load(np.arange(2)))
    assert frames.lengths.tolist() == [2, 1]
    assert spans[:, 0] == pytest.approx([0, 40 / 3, 20 / 3])


def test_the_times_in_a_clip_are_those_of_the_file_that_it_was_cut_from(talk, model, tmp_path):
    rows = shutil.copytree(talk.file.parent, tmp_path / "files") / "clips.csv"
    rows.write_text("video,start,end,caption\ntalk.mp4,12,20,bars\n")
    dataset = vltk.fetch(rows, task="retrieval", split="all", workers=1)
    stored = vltk.extract(dataset, features="embedding", model=model, fps=0.25, **ON_CPU)
    for rerank in (None, model):
        found = vltk.search(stored, text="the end", rerank=rerank, **ON_CPU)
        assert sorted((row["found_in"], row["start"], row["end"]) for row in found) == [
            ("picture", 12, 16),
            ("picture", 16, 20),
            ("subtitles", 18, 19),
        ]


def test_subtitles_that_cannot_be_read_are_named(talk, model, tmp_path):
    video = shutil.copy(talk.file, tmp_path)
    (tmp_path / "talk.srt").write_text("1\n00:00:00,000 --> 00:00:01,000\ncafé\n", "cp1252")
    with pytest.raises(VltkError, match=r"talk\.srt cannot be read \(not UTF-8 text\): save them"):
        vltk.predict(model, video, text="bars", **ON_CPU)
