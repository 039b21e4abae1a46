"""Every stage on a real S3 server, against the same stage on a disk."""

import json
import os
import re
import subprocess
import time

import pytest
import torch

import vltk
from tests.conftest import VLTK
from tests.foreign import photo, write_photos, write_samples
from tests.numbered import ENCODINGS, write_numbered
from tests.object_store import BUCKET, SECRET, client
from tests.stages.test_import_features import line
from vltk.errors import UsageError, VltkError
from vltk.stages.adopt import open_data
from vltk.stages.inspect import inspect
from vltk.store.artifact import Artifact
from vltk.store.paths import locate
from vltk.train.stopping import Stopped

SETTINGS = {"width": 32, "root_features": False}
TRAINING = {"arch": "lxmert", "size": "tiny", "batch_size": 16, "steps": 6, "settings": SETTINGS}
GRID = {"features": "grid", "model": "timm/resnet18.a1_in1k", "image_size": 64}


def fingerprint(path):
    assert vltk.verify(path) == []
    return Artifact.open(path).fingerprint


def assert_same_weights(first, second):
    one, other = (vltk.load_model(str(path)).state_dict() for path in (first, second))
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def scores(folder):
    return json.loads((folder / "scores.json").read_bytes())["scores"]


@pytest.fixture(scope="module")
def near(tmp_path_factory):
    return make(tmp_path_factory.mktemp("near"))


@pytest.fixture(scope="module")
def far(server):
    return make(f"{BUCKET}/far")


def make(home):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLTK_HOME", str(home))
        dataset = vltk.fetch("shapes", limit=60, workers=1)
        features = vltk.extract(dataset, **GRID)
        model = vltk.pretrain(features, **TRAINING)
        return {"dataset": dataset, "features": features, "model": model, "scores": vltk.evaluate(model)}


def test_a_workspace_on_a_store_gives_what_one_on_a_disk_gives(near, far, bucket):
    for kind in ("dataset", "features"):
        assert str(far[kind]) == f"{BUCKET}/far/{near[kind].name}"
        assert fingerprint(far[kind]) == fingerprint(near[kind])
        assert inspect(far[kind])["bytes"] == pytest.approx(inspect(near[kind])["bytes"], abs=100)
    assert_same_weights(far["model"], near["model"])
    assert scores(far["scores"]) == scores(near["scores"])
    assert inspect(far["model"])["last_step"]["step"] == 6
    assert not (far["model"] / "checkpoint.safetensors").exists()


def test_a_report_on_a_store_is_the_one_on_a_disk(near, far, bucket):
    for kind in ("dataset", "features", "scores"):
        theirs = vltk.report(far[kind], output=f"{bucket}/{kind}.html", csv=f"{bucket}/{kind}.csv")
        pictures = [
            re.findall(b'jpeg;base64,[^"]*', page.read_bytes()) for page in (theirs, vltk.report(near[kind]))
        ]
        assert str(theirs) == f"{bucket}/{kind}.html" and pictures[0] and pictures[0] == pictures[1]
    assert b'class="heaviest"' in vltk.report(far["model"]).read_bytes()


def test_commands_pipe_urls_and_find_the_last_work(vltk, far, bucket):
    environment = os.environ | {"VLTK_HOME": f"{BUCKET}/far"}
    listed = json.loads(vltk("list", "artifacts", "--json", env=environment).stdout)
    assert {row["kind"]: row["path"] for row in listed} == {kind: str(path) for kind, path in far.items()}
    assert vltk("verify", env=environment).stdout == f"{far['scores']}\n"
    kept = vltk("filter", "--min-words=8", "-o", bucket, piped=f"{far['dataset']}\n").stdout
    assert kept == f"{bucket}\n"
    assert json.loads(vltk("inspect", "--json").stdout)["inputs"] == [str(far["dataset"])]


def test_a_local_model_from_remote_features_names_them_by_url_alone(near, far, bucket):
    model = vltk.pretrain(str(far["features"]), **TRAINING)
    assert_same_weights(model, near["model"])
    assert Artifact.open(model).manifest.inputs[0].path == str(far["features"])
    assert SECRET not in (model / "vltk.json").read_text()
    assert scores(vltk.evaluate(model)) == scores(near["scores"])


def test_a_stopped_run_continues_from_its_checkpoint_on_the_store(near, bucket, capsys):
    with pytest.raises(Stopped):
        vltk.pretrain(near["features"], **TRAINING, output=bucket, stop_after="3steps", log=["tensorboard"])
    assert_same_weights(vltk.pretrain(near["features"], **TRAINING, output=bucket), near["model"])
    assert "continuing after step 3" in capsys.readouterr().err
    assert client().ls(f"{bucket}/logs")


def test_pixels_train_from_a_store(near, far, bucket):
    options = TRAINING | {"arch": "clip", "steps": 2, "settings": {}}
    assert_same_weights(*(vltk.pretrain(made["dataset"], **options) for made in (near, far)))


def test_a_model_is_exported_to_a_store_and_imported_into_one(near, far, bucket, tmp_path):
    client().pipe_file(f"{bucket}/out/.unfinished", b"as a killed export leaves it")
    client().pipe_file(f"{bucket}/out/config.json", b"{}")
    there, here = vltk.export(far["model"], output=f"{bucket}/out"), vltk.export(far["model"])
    assert {p.name: p.read_bytes() for p in there.iterdir()} == {
        p.name: p.read_bytes() for p in here.iterdir()
    }
    with pytest.raises(UsageError, match="something other"):
        vltk.export(far["model"], best=True, output=there)
    assert_same_weights(vltk.import_model(here, output=f"{bucket}/in"), vltk.import_model(here))


@pytest.mark.parametrize("kind", ["dataset", "features"])
@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_torch_dataset_reads_a_store_from_worker_processes(near, far, bucket, kind, start):
    ours, theirs = vltk.ArtifactDataset(str(far[kind])), vltk.ArtifactDataset(near[kind])
    name = "image" if kind == "dataset" else "features"
    assert torch.equal(ours[9][name], theirs[9][name])
    loader = torch.utils.data.DataLoader(
        ours, None, num_workers=1, multiprocessing_context=start, timeout=120
    )
    assert all(torch.equal(one[name], other[name]) for one, other in zip(loader, theirs, strict=True))


def test_filtering_on_a_store_keeps_the_same_rows(near, far, bucket):
    options = {"min_words": 8, "duplicates": "near", "where": "width > 0", "workers": 1}
    there = vltk.filter_dataset(far["dataset"], output=bucket, **options)
    assert fingerprint(there) == fingerprint(vltk.filter_dataset(near["dataset"], **options))


def test_a_codebook_is_fitted_and_read_on_a_store(near, far, bucket):
    options = GRID | {"features": "codes", "vocabulary": 9}
    there, here = (
        vltk.extract(far["dataset"], output=bucket, **options),
        vltk.extract(near["dataset"], **options),
    )
    assert fingerprint(there) == fingerprint(here)
    assert not list((there / "fitting").rglob("*"))
    again = vltk.extract(near["dataset"], features="codes", codebook=bucket)
    assert torch.equal(vltk.ArtifactDataset(again)[0]["features"], vltk.ArtifactDataset(there)[0]["features"])


@pytest.mark.parametrize("name", ["", "/{00..01}.tar", "/*.tar"])
def test_foreign_tars_are_read_where_they_lie(bucket, tmp_path, name):
    for number in range(2):
        write_photos(tmp_path / f"tars/{number:02d}.tar", range(10 * number, 10 * number + 10))
    client().put(f"{tmp_path}/tars/", f"{bucket}/", recursive=True)
    dataset = open_data(bucket + name)
    assert set(dataset.stored(["tar"])["tar"].to_pylist()) == {f"{bucket}/00.tar", f"{bucket}/01.tar"}
    assert [data for shard in dataset.shards for _, data in shard.members("jpg")] == list(
        map(photo, range(20))
    )
    assert len(Artifact.open(vltk.filter_dataset(bucket + name, min_words=1)).stored(["key"])) == 20

    client().put_file(write_photos(tmp_path / "other.tar", range(50, 60)), f"{bucket}/01.tar")
    with pytest.raises(VltkError, match="has changed"):
        vltk.ArtifactDataset(dataset.path)


def test_features_are_imported_from_files_on_a_store(bucket, tmp_path):
    samples = {str(n): {"jpg": photo(n), "txt": "a photo", "json": {"image_id": n}} for n in range(12)}
    client().put_file(write_samples(tmp_path / "0.tar", samples), f"{bucket}/tars/0.tar")
    (tmp_path / "f.tsv").write_text("".join(line("bottom-up", n).rstrip("\n") + "\n" for n in range(12)))
    client().put_file(tmp_path / "f.tsv", f"{bucket}/files/f.tsv")
    dataset = vltk.fetch(f"{bucket}/tars", output=f"{bucket}/dataset")
    assert Artifact.open(dataset).stored(["tar"])["tar"][0].as_py() == "../tars/0.tar"
    there = vltk.import_features(f"{bucket}/files", data=dataset, output=f"{bucket}/features")
    assert fingerprint(there) == fingerprint(vltk.import_features(tmp_path / "f.tsv", data=dataset))


def test_features_of_shared_pictures_are_borrowed_within_a_store(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("VLTK_HOME", f"{bucket}/home")
    for number in range(2):
        tar = write_photos(tmp_path / f"{number}.tar", range(10 * number, 10 * number + 10))
        client().put_file(tar, f"{bucket}/tars/{number}.tar")
    first, both = vltk.extract(f"{bucket}/tars/0.tar", **GRID), vltk.extract(f"{bucket}/tars", **GRID)
    assert inspect(both)["borrows_from"] == [str(first)]
    assert vltk.verify(both) == []
    assert torch.equal(vltk.ArtifactDataset(both)[3]["features"], vltk.ArtifactDataset(first)[3]["features"])


@pytest.mark.slow
def test_a_killed_fetch_continues_with_the_shards_that_it_has(vltk, bucket, relay, tmp_path):
    arguments = ["fetch", "shapes", "--limit=1200", "--image-size=32", "--workers=2", "-o"]
    with subprocess.Popen([*VLTK, *arguments, bucket], stderr=subprocess.DEVNULL) as process:
        while not (locate(bucket) / "00001.parquet").exists():
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()
    assert not Artifact.peek(bucket).manifest.complete
    relay.reset()
    assert vltk(*arguments, bucket).stdout == f"{bucket}\n"
    assert not [path for method, path, _ in relay.requests if method == "PUT" and "00001" in path]
    vltk(*arguments, tmp_path / "near")
    assert fingerprint(bucket) == fingerprint(tmp_path / "near")


def test_videos_are_fetched_to_a_store_and_decoded_from_it(bucket, tmp_path):
    (folder := tmp_path / "videos").mkdir()
    for number in range(3):
        write_numbered(folder / f"{number}.mp4", range(30 + 10 * number), encoding=next(iter(ENCODINGS)))
        (folder / f"{number}.txt").write_text(f"video number {number}")
    options = GRID | {"features": "frame"}
    there = vltk.extract(vltk.fetch(folder, output=bucket, workers=1), **options)
    assert fingerprint(there) == fingerprint(vltk.extract(vltk.fetch(folder, workers=1), **options))
    assert inspect(bucket)["video_seconds"] == pytest.approx(120 / 25, abs=0.1)


@pytest.mark.slow
def test_two_ranks_write_one_model_to_a_store(near, far, bucket):
    there = vltk.pretrain(far["features"], **TRAINING, devices=2, output=bucket)
    assert_same_weights(there, vltk.pretrain(near["features"], **TRAINING, devices=2))
