import re
from pathlib import PurePosixPath

import pytest

from vltk.media.subtitles import BadSubtitles, Cue, pair_subtitles, read_subtitles, within

SRT = """1
00:00:01,000 --> 00:00:02,500
{\\an8}<i>Café</i> at
<font color="red">R&D, 1 < 2 > 0</font>

2
00:00:03,000 --> 00:00:04,000 X1:10 X2:20 Y1:1 Y2:2
1984

3
01:00:05,250 --> 01:00:06,000
NOTE the end
"""
VTT = """WEBVTT - a talk
Kind: captions

STYLE
::cue { color: red }

opening
00:01.000 --> 00:02.500 align:start
<v.loud Ann>Caf&eacute;</v> at
R&amp;D, 1 &lt; 2 &gt; 0

NOTE checked
twice

00:03.000 --> 00:04.000
1984

the end
01:00:05.250 --> 01:00:06.000
NOTE the end
"""
CUES = [Cue(1, 2.5, "Café at R&D, 1 < 2 > 0"), Cue(3, 4, "1984"), Cue(3605.25, 3606, "NOTE the end")]


@pytest.mark.parametrize(
    "text",
    [
        SRT,
        VTT,
        "\ufeff" + VTT.replace("\n", "\r\n"),
        "\n\n" + SRT.replace("\n", " \r"),
        SRT.replace("\n", "\r\r\n"),
        SRT.replace("\n\n", "\n").rstrip() + "\x1a",
        re.sub(r"^\d\n", "", SRT, flags=re.M),
        re.sub(r",(\d{3})", lambda match: "." + match[1][:2], SRT).replace(" --> ", "->"),
        "\n\n".join(reversed(SRT.split("\n\n"))),
    ],
)
def test_files_as_people_have_them(text):
    assert read_subtitles(text.encode()) == CUES


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(encoding):
    assert read_subtitles(SRT.encode(encoding), encoding) == CUES
    with pytest.raises(BadSubtitles, match="name its encoding"):
        read_subtitles(SRT.encode(encoding))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SRT.replace("04,000", "0x,000"), "line 7 has times"),
        (SRT.replace("04,000", "02,000"), "line 7 ends before"),
        ("<html>Not found", "neither SRT nor WebVTT"),
    ],
)
def test_faults_are_named(text, message):
    with pytest.raises(BadSubtitles, match=message):
        read_subtitles(text.encode())


def screens(*cues):
    blocks = (f"00:{start:06.3f} --> 00:{end:06.3f}\n{text}" for start, end, text in cues)
    return read_subtitles("\n\n".join(["WEBVTT", *blocks]).encode())


def test_scrolling_captions_give_each_line_once():
    assert screens(
        (0, 1.99, " \nfirst<00:00:00.500><c> we</c><00:00:01.000><c> chop</c>"),
        (1.99, 2, "first we chop\n "),
        (2, 3.99, "first we chop\nthe<00:00:02.500><c> onions</c>"),
        (3.99, 4, "the onions\n "),
        (4, 6, "the onions\nthe onions"),
    ) == [(0, 2, "first we chop"), (2, 4, "the onions"), (4, 6, "the onions")]


def test_growing_captions_are_one_cue_but_words_said_again_are_two():
    growing = (0, 1, "first"), (1, 2, "first we"), (2, 3, "first we chop\nthe"), (3, 4, "the onions")
    assert screens(*growing) == [(0, 3, "first we chop"), (2, 4, "the onions")]
    again = [(0, 1, "No."), (1, 2, "No. Never."), (3, 4, "No. Never.")]
    assert screens(*again) == again


def test_a_clip_takes_the_cues_that_are_mostly_its_own():
    cues = [Cue(8, 10.5, "before"), Cue(9.5, 12, "early"), Cue(19, 20.5, "late"), Cue(20, 20, "after")]
    assert within(cues, 10, 20) == [(0, 2, "early"), (9, 10, "late")]
    assert within([Cue(0, 60, "song")], 10, 12) == [(0, 2, "song")]


@pytest.mark.parametrize(
    ("names", "language", "chosen"),
    [
        ("talk.en.srt", None, "talk.en.srt"),
        ("talk.de.srt talk.en-US.vtt", None, "talk.en-US.vtt"),
        ("talk.en.srt Talk.SRT", None, "Talk.SRT"),
        ("talk.en.forced.srt talk.eng.sdh.srt", "en", "talk.eng.sdh.srt"),
        ("talk.srt talk.pt_BR.srt talk.en.srt", "pt", "talk.pt_BR.srt"),
        ("talk.mp4.srt", None, "talk.mp4.srt"),
        ("talk.en.srt", "de", None),
        ("talk.part2.srt talk2.srt other/talk.srt talk.de.srt talk.de.mp4", None, None),
    ],
)
def test_pairing(names, language, chosen):
    pairs = pair_subtitles(map(PurePosixPath, ["talk.mp4", *names.split()]), language)
    assert pairs.get(PurePosixPath("talk.mp4")) == (chosen and PurePosixPath(chosen))


def test_real_files(test_data):
    english, german = (
        read_subtitles((test_data / f"videos/misc/sintel-{language}.vtt").read_bytes())
        for language in ("en", "de")
    )
    assert english[:2] == [(0, 12, "[Test]"), (18.7, 21.5, "This blade has a dark past.")]
    assert german[1] == (18.7, 21.5, "Diese Klinge birgt eine finstere Vergangenheit.")
