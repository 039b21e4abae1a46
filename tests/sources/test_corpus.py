import gzip

import pytest

from tests.sources.published import lines, write
from vltk.errors import VltkError
from vltk.sources import corpus, find_source
from vltk.sources.source import Request
from vltk.stages.fetch import fetch
from vltk.store.artifact import Artifact

TEXTS = [f'Line {n} says "hello", and then stops; so it goes' for n in range(9)] + [
    "See http://a.test/1.jpg now"
]
PLAIN = "\n".join(TEXTS)


def texts(path):
    return Artifact.open(path).table("text")["text"].to_pylist()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", PLAIN),
        ("a.TXT", "\ufeff" + "\r\n\r\n".join(TEXTS) + "\r\n"),
        ("a.txt.gz", gzip.compress(PLAIN.encode())),
        ("a.jsonl", lines({"id": at, "Text": text} for at, text in enumerate(TEXTS))),
    ],
)
def test_a_corpus_is_an_example_a_line(tmp_path, name, content):
    path = write(tmp_path / "in", {name: content}) / name
    assert texts(fetch(path, limit=3)) == TEXTS[:3]
    assert texts(fetch(path)) == TEXTS


def test_files_named_for_splits_keep_them(tmp_path):
    folder = write(tmp_path / "in", {"wiki.train.raw": PLAIN, "wiki.valid.raw": "Held out of it all"})
    table = Artifact.open(fetch(folder)).table("text").to_pylist()
    assert [row["text"] for row in table if row["split"] != "train"] == ["Held out of it all"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "http://a.test/1\nhttp://a.test/2\n"),
        ("a.txt", "Photos that I took last year\na dog on a beach http://a.test/1\n"),
        ("a.txt", "a.test/1 a dog on a beach\n"),
        ("a.txt", "1.jpg#0 a dog on a beach\n"),
        ("a.txt", "17\ta dog on a beach\n"),
        ("a.txt", "17\n18\n"),
        ("a.jsonl", lines([{"image_id": 17, "text": "a dog on a beach"}])),
        ("a.jsonl", lines([{"where": "http://a.test/1", "text": "a dog on a beach"}])),
    ],
)
def test_what_may_be_a_list_is_a_corpus_only_when_told(tmp_path, name, content):
    path = str(write(tmp_path / "in", {name: content}) / name)
    assert find_source([path], Request()).identity["source"] == "list"
    assert find_source([path], Request(text=True)).identity["source"] == "text"


@pytest.mark.parametrize("media", ["a.jpg", "a.mp4"])
def test_captions_beside_their_media_are_no_corpus(tmp_path, media):
    assert corpus.files_in(write(tmp_path, {"a.txt": PLAIN, "README.md": ""})) == [tmp_path / "a.txt"]
    assert corpus.files_in(write(tmp_path, {media: ""})) == []


def test_another_encoding_is_named(tmp_path):
    path = write(tmp_path / "in", {"a.txt": "Un café au lait ici".encode("cp1252")}) / "a.txt"
    with pytest.raises(VltkError, match="--encoding"):
        fetch(path)
    assert texts(fetch(path, encoding="cp1252")) == ["Un café au lait ici"]
