"""What another program writes, vltk's parsers read back. Whatever else they are given, they explain."""

import csv
import json
from contextlib import suppress
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from vltk.batches.parsing import read_graph
from vltk.errors import VltkError
from vltk.media.subtitles import BadSubtitles, Cue, read_subtitles, within
from vltk.sources import gather as gathering
from vltk.sources import json_lists
from vltk.sources.cells import as_boxes, as_list, as_number
from vltk.sources.lists import read_records, read_rows
from vltk.sources.source import Request, Row
from vltk.sources.times import as_seconds
from vltk.stages.score.files import Given

AWKWARD = st.text("ab é1,;|'\"\\[]{}\t\n", max_size=10)
CELLS = AWKWARD.map(lambda text: f"x{text}y")
MORE = settings(max_examples=150)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@MORE
@given(st.lists(AWKWARD, max_size=12))
@example(['say "a" "b"', " "])
def test_a_list_of_texts_comes_back_from_json_python_and_numpy(texts):
    for printed in (json.dumps(texts), str(texts), str(np.array(texts))):
        assert as_list(printed) == texts


@given(st.lists(st.lists(st.integers(0, 64), min_size=4, max_size=4).map(sorted), min_size=1, max_size=6))
def test_boxes_come_back_from_json_and_numpy(corners):
    boxes = np.array(corners) / 64
    for printed in (json.dumps(boxes.tolist()), str(boxes)):
        assert as_boxes(printed) == as_list(printed) == boxes.tolist()


@MORE
@given(st.floats(allow_nan=False, allow_infinity=False), st.integers(0, 6))
def test_a_decimal_comma_gives_the_same_number_or_none(number, digits):
    text = f"{number:.{digits}f}"
    if digits == 3 and not text.lstrip("-").startswith("0"):  # it may stand between thousands
        with pytest.raises(ValueError):
            as_number(text.replace(".", ","))
    else:
        assert as_number(text.replace(".", ",")) == float(text)


def clock(milliseconds, point=","):
    minutes, rest = divmod(milliseconds, 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{rest // 1000:02}{point}{rest % 1000:03}"


@given(st.integers(0, 200_000_000))
def test_a_time_is_the_same_in_every_notation(milliseconds):
    span = timedelta(milliseconds=milliseconds)
    forms = [
        milliseconds / 1000,
        clock(milliseconds),
        span,
        pd.Timedelta(span),
        pd.Timedelta(span).isoformat(),
    ]
    assert [as_seconds(str(form)) for form in forms] == pytest.approx([milliseconds / 1000] * 5, abs=1e-6)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | AWKWARD,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(AWKWARD, inner, max_size=4),
    max_leaves=10,
)


@given(st.lists(st.dictionaries(AWKWARD, JSON, max_size=3), max_size=6), st.integers(2, 40), st.booleans())
def test_a_json_array_is_the_same_wherever_its_chunks_end(folder, records, chunk, is_indented):
    (path := folder / "list.json").write_text(json.dumps(records, indent=8 if is_indented else None))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_lists, "CHUNK", chunk)
        assert [record for _, record in read_records(path, Request())] == records


@MORE
@given(st.lists(CELLS, min_size=1, max_size=5), st.sampled_from(",;\t"), st.booleans())
def test_predictions_come_back_from_a_csv_writer(folder, answers, separator, quotes_all):
    with (folder / "p.csv").open("w", newline="") as file:
        writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_ALL if quotes_all else 0)
        writer.writerows([("id", "answer"), *enumerate(answers)])
    rows = Given(folder / "p.csv").records(["id"], "answer")
    assert [row["answer"].split() for row in rows] == [answer.split() for answer in answers]


PIECES = [*',;|\t\n\n\r"  []{}:\0', "url", "caption", "split", "http://x.test/a.jpg", "b.mp4", "a dog", "1.5"]
PIECES += ['"images"', '"annotations"', '"url"', "null", "start", "end"]


@MORE
@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join), st.sampled_from(["csv", "json", "txt"]))
def test_any_text_gives_rows_or_a_message(folder, text, suffix):
    (path := folder / f"any.{suffix}").write_text(text)
    for media in ("image", "video"):
        with suppress(VltkError):
            assert all(row.location for row in read_rows(path, Request(media=media), urls=False))


KEYS = st.sampled_from(["images", "annotations", "url", "id", "train", "val", "columns", "data", "a.jpg"])


@MORE
@given(st.recursive(st.none() | KEYS, lambda one: st.lists(one, max_size=2) | st.dictionaries(KEYS, one)))
def test_any_json_gives_rows_or_a_message(folder, document):
    (path := folder / "any.json").write_text(json.dumps(document))
    with suppress(VltkError):
        assert all(row.location for row in read_rows(path, Request(), urls=False))


ROWS = st.tuples(
    st.sampled_from("abcdefghij"),
    st.sampled_from(["", "train", "val"]),
    st.sampled_from([None, None, None, ["bad_row", "why"]]),
    st.sampled_from([None, None, None, [0, 1], [1, 2]]),
).map(lambda cells: Row(cells[0], split=cells[1], problem=cells[2], span=cells[3]))


@MORE
@given(st.lists(ROWS, max_size=20), st.integers(1, 8), st.booleans())
def test_gathering_is_grouping_in_memory(rows, block, do_hashes_collide):
    rows = [row._replace(captions=[str(at)]) for at, row in enumerate(rows)]
    groups, of_files, of_clips = {}, {}, {}
    for row in rows:
        usual = of_files.setdefault(row.location, row.split or "train")
        split = of_clips.setdefault((row.location, str(row.span)), row.split or usual)
        groups.setdefault((row.location, split), []).append(row)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gathering, "BLOCK_ROWS", block)
        if do_hashes_collide:
            patch.setattr(gathering, "hash", lambda location: ord(location) // 3, raising=False)
        listing = gathering.gather(rows, None)
        for split in ("train", "val"):
            own = [group for (_, its), group in groups.items() if its == split]
            expected = [
                (group[0].location, [row.captions[0] for row in group if str(row.span) == span])
                for group in sorted(own, key=lambda group: bool(group[0].problem))
                for span in dict.fromkeys(str(row.span) for row in group)
            ]
            assert [(row.location, row.captions) for row in listing.rows(split)] == expected
            assert listing.counts.get(split, 0) == len(expected)


LINES = st.lists(st.sampled_from(["Go", "42", "é, no", "NOTE", "a > b", "1 2"]), min_size=1, max_size=3)


@MORE
@given(
    st.lists(st.tuples(st.integers(100, 4_000_000), st.integers(1, 9000), LINES), max_size=5),
    st.sampled_from(["srt", "vtt", "named vtt"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_subtitles_come_back_as_they_were_written(screens, form, line_end):
    cues, text, end, point = [], "" if form == "srt" else "WEBVTT\n\n", 0, "," if form == "srt" else "."
    for number, (pause, length, lines) in enumerate(screens, 1):
        start, end = end + pause, end + pause + length
        cues.append(Cue(start / 1000, end / 1000, " ".join(lines)))
        name = {"srt": f"{number}\n", "vtt": "", "named vtt": f"cue {number}\n"}[form]
        text += "\n".join([f"{name}{clock(start, point)} --> {clock(end, point)}", *lines, "\n"])
    assert read_subtitles(text.replace("\n", line_end).encode()) == cues


@given(st.lists(st.sampled_from(["WEBVTT", "\n", "\n", "1", "00:01.5", "1:00:02,0", " --> ", "<i>", "NOTE"])))
def test_any_text_gives_cues_in_order_or_a_message(pieces):
    with suppress(BadSubtitles):
        cues = read_subtitles("".join(pieces).encode())
        assert all(cue.text and cue.start <= cue.end for cue in cues)
        assert [cue.start for cue in cues] == sorted(cue.start for cue in cues)


@given(st.integers(0, 90), st.integers(1, 10), st.integers(11, 89))
def test_of_two_adjacent_clips_one_has_each_cue(start, length, bound):
    cue = Cue(start, start + length, "words")
    assert within([cue], 0, bound) or within([cue], bound, 100)


@given(st.lists(st.lists(st.sampled_from(["dog", "red ball", "on"]), min_size=1, max_size=3).map(tuple)))
def test_a_scene_graph_comes_back_with_every_object_once(nodes):
    graph = read_graph(", ".join(f"({', '.join(node)})" for node in nodes))
    assert sorted(graph) == sorted(
        {*nodes, *((node[0],) for node in nodes), *(n[2:] for n in nodes if n[2:])}
    )
