"""Each number in docs/limits.md is the one that is enforced."""

import io
import json
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import click
import pytest

from vltk import Artifact, VltkError, fetch, pretrain
from vltk.cli.conventions import find_inputs
from vltk.download.policy import Policy
from vltk.features import IMAGE_SIZES
from vltk.features.codes import VOCABULARIES
from vltk.features.frame import LONGEST_WINDOW
from vltk.features.grid import LARGEST_GRID
from vltk.features.spans import checked_rate
from vltk.jobs.local import worker_count
from vltk.media import images, timeline
from vltk.media.subtitles import BadSubtitles, read_subtitles
from vltk.sources import feature_files, files, find_source, text
from vltk.sources.braces import expanded
from vltk.sources.cells import BadCell
from vltk.sources.lists import explaining, read_records
from vltk.sources.source import Request
from vltk.sources.tar_samples import read_said
from vltk.sources.tars import Member
from vltk.stages.compare.variants import MOST_RUNS
from vltk.stages.evaluate.breakdown import MOST_GROUPS
from vltk.stages.fetch.options import VIDEO_POLICY
from vltk.stages.filter.expression import Condition
from vltk.stages.generate import MOST_CANDIDATES, MOST_PICTURES
from vltk.systems import SYSTEMS
from vltk.tasks import task_columns
from vltk.tasks.tuned import changed
from vltk.tasks.writing import WritingSettings

PAGE = (Path(__file__).parents[1] / "docs" / "limits.md").read_text()
STATED = {name: int(most.replace(",", "")) for name, most in re.findall(r"\| (.+?) \| ([\d,]+) \|", PAGE)}
URL = "http://x.test/a.jpg"


def records(content, name="list.csv"):
    Path(name).write_text(content)
    with explaining(Path(name), Request()):
        return [record for _, record in read_records(Path(name), Request())]


def beside_an_image(size):
    Path("a.jpg").touch()
    Path("a.txt").write_text("x" * size)
    find_source(["."], Request()).open(None, None)


def in_a_tar(size):
    @dataclass
    class Sample:
        others: list

    Path("a.txt").write_text("x" * size)
    read_said(Sample([Member("a.txt", Path("a.txt"), 0, size)]))


def piped(size):
    reader, writer = os.pipe()

    class Stdin:
        buffer = io.BytesIO(b"x" * size)

        def fileno(self):
            return reader

    with pytest.MonkeyPatch.context() as patch, click.Context(click.Command("eval")) as context:
        context.call_on_close(lambda: [os.close(reader), os.close(writer)])
        context.meta["command"] = "vltk eval"
        patch.setattr(sys, "stdin", Stdin())
        find_inputs([])


def with_choices(count):
    record = {"question": "Which?", "choices": ["a"] * count}
    task_columns("choices").example(record, {name: [name] for name in record})


def setting(name):
    return lambda value: SYSTEMS["clip"].preset("tiny").override({name: value})


def training_for(steps):
    with pytest.raises(VltkError) as raised:  # at best it gets as far as its input
        pretrain("nowhere", arch="clip", size="tiny", steps=steps)
    if "nowhere" not in str(raised.value):
        raise raised.value


TRIALS = {
    "A line": lambda size: records(f"url,caption\n{URL},a\n" * 200 + f"{URL},".ljust(size, "x")),
    "An item of a JSON array": lambda size: records(f'[{{}}, ["{"x" * (size - 4)}"], {{}}]', "list.json"),
    "A caption file": beside_an_image,
    "A text in a tar": in_a_tar,
    "Columns": lambda count: records("url,caption" + ",x" * (count - 2)),
    "Choices": with_choices,
    "A pattern's ranges": lambda count: expanded(f"{{1..{count}}}"),
    "Paths on stdin": piped,
    "A condition": lambda size: Condition("x" * size),
    "Subtitles": lambda size: read_subtitles(b"WEBVTT".ljust(size)),
    "`extract --fps`": checked_rate,
    "`generate --guidance`": lambda scale: SYSTEMS["cm3"].preset("tiny").guidance_for(scale),
    "`--workers`": worker_count,
    "`--steps`": training_for,
    "`--set max_tokens`": setting("max_tokens"),
    "`--set` a count": lambda count: changed(WritingSettings(), {"beams": count}),
    "`--set image_size`": setting("image_size"),
    "`--set` a width": setting("width"),
    "`--set` any other whole number": setting("batch_size"),
}
# Too dear to reach here: each is the number that its check compares with.
CONSTANTS = {
    "A file that is read whole": text.LONGEST_DOCUMENT,
    "A downloaded image": Policy.max_bytes,
    "A local image": files.MAX_FILE_BYTES,
    "An image or a frame": images.MAX_PIXELS,
    "A downloaded video": VIDEO_POLICY["max_bytes"],
    "A video's length": timeline.MAX_SECONDS / 3600,
    "A video's frames": timeline.MAX_FRAMES,
    "Imported regions": feature_files.LONGEST_LINE,
    "`extract --image-size`": IMAGE_SIZES[-1],
    "`extract --grid`": LARGEST_GRID,
    "`extract --window`": LONGEST_WINDOW,
    "`extract --vocabulary`": VOCABULARIES[-1],
    "`generate --candidates`": MOST_CANDIDATES,
    "Generated pictures": MOST_PICTURES,
    "A comparison": MOST_RUNS,
    "`eval --by`": MOST_GROUPS,
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    yield
    for path in (tmp_path / "here").iterdir():
        path.unlink()


def test_the_page_states_every_limit_and_no_other():
    assert STATED.keys() == {*TRIALS, *CONSTANTS, "A quoted row"}
    assert {name: STATED[name] for name in CONSTANTS} == CONSTANTS


@pytest.mark.parametrize("name", TRIALS)
def test_the_limit_is_accepted_and_one_more_is_refused(name):
    TRIALS[name](most := STATED[name])
    with pytest.raises((VltkError, BadCell, BadSubtitles), match=f"{most:,}"):
        TRIALS[name](most + 1)


def test_a_quoted_row_has_so_many_lines_and_no_more():
    def rows(more):
        return records(f'url,caption\n{URL},"a' + "\nb" * more + '"\n')

    assert len(rows(STATED["A quoted row"])) == 1 < len(rows(STATED["A quoted row"] + 1))


def test_a_whole_file_is_read_no_further_than_its_limit():
    class Endless(io.TextIOBase):
        def read(self, size):
            return "x" * size

    with pytest.raises(text.TooLarge, match="3,000,000"):
        text.whole(Endless(), 3_000_000)


def test_a_limit_of_any_size_takes_all_the_rows():
    Path("corpus.txt").write_text("a dog runs on grass\ntwo red birds sit\n")
    assert len(Artifact.open(fetch("corpus.txt", limit=10**30, workers=1)).stored(["key"])) == 2


def test_one_json_object_may_be_longer_than_a_line():
    assert len(records(json.dumps({URL: "x" * STATED["A line"]}), "list.json")) == 1


@pytest.mark.parametrize("content", ["[" * 100_000, '{"a":' * 100_000])
def test_endless_nesting_is_explained(content):
    Path("list.json").write_text(content)
    with pytest.raises(VltkError, match="nested too deeply"):
        find_source(["list.json"], Request())


@pytest.mark.parametrize("cell", ["a " + "b" * 300_000, '"' + "a," * 150_000 + '"', "a" + "," * 300_000])
def test_a_long_cell_does_not_cost_its_square(cell):
    """Each would take many minutes."""
    Path("list.csv").write_text(f"url,words\n{URL},two red birds\n{URL}?1,two red birds\n{URL}?2,{cell}\n")
    rows = find_source(["list.csv"], Request()).open(None, None).rows("train")
    assert [row.captions for row in rows] == [*[["two red birds"]] * 2, [cell.rstrip(",").strip('"')]]
