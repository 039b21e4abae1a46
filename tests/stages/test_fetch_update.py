"""`fetch --update`."""

import json
import random
import shutil

import pytest

from tests.servers import answer, picture, serve
from tests.stages.test_fetch import captions_by_url, index, make_folder, shard_files
from vltk.errors import VltkError
from vltk.stages.fetch import fetch, shards
from vltk.stages.verify import verify
from vltk.store.artifact import Artifact

OPTIONS = {"allow_private": True, "workers": 1}


@pytest.fixture
def server():
    with serve({f"/{n}.jpg": picture(n) for n in range(100)}) as server:
        yield server


@pytest.fixture
def write_list(server, tmp_path):
    """Each entry is a picture's number, or a line as it is."""

    def write(entries):
        lines = [n if isinstance(n, str) else f"photo {n}\t{server.url}/{n}.jpg" for n in entries]
        (tmp_path / "list.tsv").write_text("caption\turl\n" + "\n".join(lines))
        server.requests.clear()
        return tmp_path / "list.tsv"

    return write


def counts(path):
    return Artifact.open(path).manifest.counts


def test_only_the_new_rows_are_fetched_wherever_they_stand(vltk, server, write_list):
    path = fetch(write_list([*range(30), "no url", 404]), update=True, **OPTIONS)
    before, files = index(path), shard_files(path)
    entries = [*range(50), "no url", 404]
    random.Random(0).shuffle(entries)
    urls = write_list(entries)
    assert "Fetching 20 images" in vltk("fetch", urls, "--update", "--dry-run").stderr
    assert vltk("fetch", urls, "--update", "--allow-private").stdout.strip() == str(path)
    assert sorted(server.paths) == [f"/{n}.jpg" for n in range(30, 50)]
    assert index(path)[:32] == before and shard_files(path).items() > files.items()
    assert captions_by_url(path) == {f"{server.url}/{n}.jpg": [f"photo {n}"] for n in range(50)}
    assert (counts(path)["rows"], counts(path)["failures"]) == (52, {"bad_row": 1, "not_found": 1})
    assert fetch(urls, **OPTIONS) == fetch(urls, update=True, **OPTIONS) == path
    assert Artifact.open(path).revision == 2 and len(server.paths) == 20 and verify(path) == []


def test_an_update_resumes_and_is_mended_like_any_run(write_list, tmp_path, monkeypatch):
    whole = fetch(write_list(range(40, 60)), output=tmp_path / "whole", **OPTIONS)
    cut = shutil.copytree(whole, tmp_path / "cut")
    urls = write_list(range(100))
    expected, write = shard_files(fetch(urls, output=whole, update=True, **OPTIONS)), shards.Draft.write

    def write_until_interrupted(draft, holdout):
        if len(list(cut.glob("*.parquet"))) == 4:
            raise KeyboardInterrupt
        write(draft, holdout)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shards.Draft, "write", write_until_interrupted)
        fetch(urls, output=cut, update=True, **OPTIONS)
    assert shard_files(fetch(urls, output=cut, update=True, **OPTIONS)) == expected
    (cut / "00000.parquet").unlink()
    assert captions_by_url(fetch(urls, output=cut, **OPTIONS)) == captions_by_url(whole)
    assert counts(cut)["success"] == 100


def test_retries_and_limits_keep_their_keys_after_an_update(server, write_list):
    server.routes["/9.jpg"] = answer(503, headers={"Retry-After": "3600"})
    path = fetch(write_list(range(5, 20)), limit=5, per_host=1, **OPTIONS)
    server.routes["/9.jpg"] = picture(9)
    urls = write_list([*range(30, 40), *range(5, 20)])
    fetch(urls, limit=7, update=True, **OPTIONS)
    assert sorted(server.paths) == ["/30.jpg", "/31.jpg", "/9.jpg"]
    stored = Artifact.open(fetch(urls, **OPTIONS)).stored(["key", "caption"]).sort_by("key")
    assert stored["caption"].to_pylist() == [
        f"photo {n}" for n in (*range(5, 10), *range(30, 40), *range(10, 20))
    ]
    assert Artifact.open(path).revision == 3


def test_files_that_have_been_added_mended_or_touched(tmp_path):
    folder = make_folder(tmp_path / "folder", {"a.jpg": picture(0), "b.jpg": "broken"})
    captions = make_folder(tmp_path, {"all.tsv": "".join(f"{n}.jpg\ttext {n}\n" for n in "abcd")}) / "all.tsv"
    path = fetch(folder, captions=captions)
    make_folder(folder, {"a.jpg": picture(0)})
    assert fetch(folder, captions=captions, update=True) == path and Artifact.open(path).revision == 1
    make_folder(folder, {"b.jpg": picture(1), "d.jpg": picture(3)})
    assert fetch(folder, captions=captions, update=True) == path
    assert captions_by_url(path) == {f"{n}.jpg": [f"text {n}"] for n in "abd"}
    assert (counts(path)["rows"], counts(path)["failures"]) == (4, {"missing_file": 1})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: (folder / "a.jpg").unlink(), "gone from the source"),
        (lambda folder: (folder / "a.jpg").write_bytes(picture(9)), "changed"),
        (lambda folder: (folder / "a.txt").write_text("other words"), "changed"),
    ],
)
def test_what_is_stored_cannot_be_taken_back(tmp_path, change, message):
    folder = make_folder(tmp_path / "folder", {"a.jpg": picture(0), "a.txt": "words", "b.jpg": picture(1)})
    path = fetch(folder)
    manifest = (path / "vltk.json").read_bytes()
    change(folder)
    with pytest.raises(VltkError, match=rf"'a\.jpg' is stored .* {message}"):
        fetch(folder, update=True)
    assert (path / "vltk.json").read_bytes() == manifest and fetch(folder) != path


def test_a_column_cannot_change_its_type(server, tmp_path):
    def update(*scores):
        records = [{"url": f"{server.url}/{n}.jpg", "score": score} for n, score in enumerate(scores)]
        (tmp_path / "list.json").write_text(json.dumps(records))
        return fetch(tmp_path / "list.json", save_additional_columns="score", update=True, **OPTIONS)

    assert update(1) == update(1, 2)
    with pytest.raises(VltkError, match="'score' holds double now, but int64"):
        update(1, 2, 0.5)


def test_a_copy_of_a_held_out_image_is_held_out_even_once_the_source_has_a_validation_split(tmp_path):
    folder = make_folder(tmp_path / "folder", {f"train/{n}.jpg": picture(n) for n in range(5)})
    held = next(row for row in index(fetch(folder)) if row["split"] == "val")
    make_folder(folder, {"train/copy.jpg": (folder / held["url"]).read_bytes(), "val/a.jpg": picture(9)})
    splits = [row["split"] for row in index(fetch(folder, update=True)) if row["sha256"] == held["sha256"]]
    assert splits == ["val", "val"]


def test_other_options_make_another_dataset_and_an_earlier_source_gets_its_own(write_list):
    path = fetch(write_list(range(3)), **OPTIONS)
    assert fetch(write_list(range(4)), image_size=16, update=True, **OPTIONS) != path
    assert fetch(write_list(range(4)), update=True, **OPTIONS) == path
    assert counts(fetch(write_list(range(3)), **OPTIONS))["rows"] == 3
