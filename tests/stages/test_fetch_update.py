"""`fetch --update`."""

import json
import random
import shutil

import numpy as np
import pytest

from tests.servers import answer, picture, serve
from tests.stages.test_fetch import captions_by_url, index, make_folder, shard_files
from vltk.errors import VltkError
from vltk.stages.fetch import fetch, shards
from vltk.stages.verify import verify
from vltk.store.artifact import Artifact
from vltk.store.samples import Samples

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


def contents(dataset):
    """By location, as every way of reading it must agree: the key, split, captions and picture's bytes."""
    samples = Samples(dataset, ["jpg"], ["url", "split"])
    stored = [row for row in dataset.index().to_pylist() if row["status"] == "success"]
    assert [row["key"] for row in stored] == samples.columns["key"].to_pylist()
    assert dataset.stored(["key"]) == samples.columns.select(["key"])
    captions = {row["key"]: [] for row in stored}
    for row in dataset.table("captions").to_pylist():
        captions[row["media"][0]].append(row["caption"])
    found = {
        row["url"].rpartition("/")[2]: (row["key"], row["split"], captions[row["key"]], bytes(sample["jpg"]))
        for row, sample in zip(stored, samples.read(np.arange(len(samples))), strict=True)
    }
    assert len(found) == len(stored)
    return found


def test_changed_and_removed_rows_cost_no_download_and_leave_earlier_revisions(server, write_list, capfd):
    path = fetch(write_list(range(40)), **OPTIONS)
    before, files = contents(Artifact.open(path)), shard_files(path)
    urls = write_list([f"new words\t{server.url}/3.jpg", *range(5, 41)])
    assert fetch(urls, update=True, **OPTIONS) == path and server.paths == ["/40.jpg"]
    assert "in earlier revisions only: 4." in capfd.readouterr().err
    dataset = Artifact.open(path)
    now = contents(dataset)
    assert now.pop("3.jpg") == (*before["3.jpg"][:2], ["new words"], before["3.jpg"][3])
    assert now.pop("40.jpg") and now == {f"{n}.jpg": before[f"{n}.jpg"] for n in range(5, 40)}
    assert contents(dataset.at(1)) == before and shard_files(path).items() > files.items()
    assert [counts(path)[name] for name in ("rows", "success", "removed", "failures")] == [37, 37, 4, {}]
    assert counts(path)["tables"] == {"captions": 37} and verify(path) == []

    fetch(write_list(range(40)), update=True, **OPTIONS)
    assert contents(Artifact.open(path)) == before


def test_a_changed_box_to_blur_is_applied(server, tmp_path):
    def update(boxes, **options):
        (tmp_path / "list.json").write_text(
            json.dumps([{"url": f"{server.url}/0.jpg", "text": "a", "faces": boxes}])
        )
        return contents(
            Artifact.open(fetch(tmp_path / "list.json", blur_column="faces", **options, **OPTIONS))
        )

    plain, face = update([]), [[0.1, 0.1, 0.9, 0.9]]
    assert plain != update(face, update=True) == update(face, output=tmp_path / "afresh")


def test_retouched_photos_keep_their_splits_but_renamed_ones_take_theirs_along(tmp_path):
    def update(seeds):
        files = {f"{at}.jpg": picture(seed) for at, seed in enumerate(seeds)}
        make_folder(tmp_path / "folder", files | {f"{at}.txt": "words" for at in range(40)})
        found = contents(Artifact.open(fetch(tmp_path / "folder", update=True)))
        return [found[f"{at}.jpg"][1] for at in range(40)]

    splits = update(range(40))
    assert "val" in splits and splits != splits[::-1]
    assert update(range(100, 140)) == splits
    assert update(range(139, 99, -1)) == splits[::-1]


@pytest.mark.parametrize("seed", [0, 1, 17])
def test_after_any_changes_and_lost_shards_it_holds_what_a_new_fetch_would(tmp_path, seed):
    rng, folder, out = random.Random(seed), tmp_path / "folder", tmp_path / "out"
    for step in range(6):
        for name in range(40) if step == 0 else rng.sample(range(1, 50), 20):
            image = [picture(rng.randrange(999)), picture(name), "broken"][rng.randrange(3) if name else 0]
            make_folder(folder, {f"{name}.jpg": image, f"{name}.txt": f"words {rng.randrange(2)}"})
            if name and rng.random() < 0.3:
                (folder / f"{name}.jpg").unlink()
        if step and rng.random() < 0.6:
            rng.choice(sorted(out.glob("*.parquet"))).unlink()
        updated = contents(Artifact.open(fetch(folder, output=out, update=True, workers=1)))
        afresh = contents(Artifact.open(fetch(folder, output=tmp_path / str(step), workers=1)))
        assert {name: found[2:] for name, found in updated.items()} == {
            name: found[2:] for name, found in afresh.items()
        }
        assert verify(out) == []


def test_features_follow_an_update_shard_for_shard(tmp_path):
    from vltk.stages.extract import extract

    folder = make_folder(tmp_path / "folder", {f"{n}.jpg": picture(n) for n in range(4)})
    dataset = fetch(folder)
    features = extract(dataset, features="patch", image_size=32, workers=1)
    make_folder(folder, {"1.jpg": picture(9)})
    (folder / "2.jpg").unlink()
    assert extract(fetch(folder, update=True), features="patch", image_size=32, workers=1) == features
    for revision, count in ((1, 4), (2, 3)):
        made, source = (
            Artifact.open(path).at(revision).stored(["key", "sha256"]) for path in (features, dataset)
        )
        assert made == source and len(made) == count
    assert verify(features) == []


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
