"""However a picture reaches a dataset, it has the same features, and a shared one is extracted once."""

import io
import shutil
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image

from tests.features.pictures import CPU, mean_cosine, noise
from vltk.features import make_plan
from vltk.stages import extract as stage
from vltk.stages.fetch import fetch
from vltk.stages.verify import verify
from vltk.store.artifact import Artifact
from vltk.store.output import Output

GRID = {"features": "grid", "model": "timm/resnet18.a1_in1k", "image_size": 64}


def extract(dataset, **options):
    return Artifact.open(stage.extract(dataset, **GRID | options))


def arrays(features):
    pairs = (pair for shard in features.shards for pair in shard.members("features.npy"))
    return {row["sha256"]: np.load(io.BytesIO(data)) for row, data in pairs}


def borrowed(features):
    return len(features.stored(["tar"])["tar"].drop_null())


def test_red_and_blue_arrive_alike_by_path_url_and_tar(tmp_path):
    pixels = np.zeros((64, 64, 3), np.uint8)
    pixels[:, :32, 0] = pixels[:, 32:, 2] = 255
    (photos := tmp_path / "photos").mkdir()
    Image.fromarray(pixels).save(photos / "flag.jpg", quality=95)
    with tarfile.open(tmp_path / "00000.tar", "w") as tar:
        tar.add(photos / "flag.jpg", "flag.jpg")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=photos)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        (tmp_path / "urls.txt").write_text(f"http://127.0.0.1:{server.server_port}/flag.jpg\n")
        by_url = fetch(tmp_path / "urls.txt", allow_private=True, workers=1)
        server.shutdown()

    routes = (fetch(photos, workers=1), by_url, tmp_path / "00000.tar")
    [path], [url], [tarred] = (arrays(extract(each, precision="fp32")).values() for each in routes)

    np.testing.assert_equal([url, tarred], [path, path])
    rgb, bgr = make_plan(**GRID).load(CPU, torch.float32)([pixels, pixels[..., ::-1]])
    assert mean_cosine(path.astype(np.float32), rgb["features"]) > 0.95
    assert mean_cosine(path.astype(np.float32), bgr["features"]) < 0.9


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number in range(6):
        Image.fromarray(noise(40 + 10 * number, 100, number)).save(folder / f"{number}.jpg")
        (folder / f"{number}.txt").write_text(f"picture {number}")
    return folder


@pytest.fixture
def whole_and_part(photos, tmp_path):
    """A dataset, and another that borrows four of its pictures under other keys."""
    whole, part = Artifact.open(fetch(photos, workers=1)), Output("dataset", "part", {})
    rows = [
        row | {"key": f"lent{row['key']}", "tar": f"../{whole.path.name}/{shard.tar_path.name}"}
        for shard in whole.shards
        for row, _ in shard.members("jpg")
        if row["height"] >= 60
    ]
    schema = pa.schema([(name, pa.string()) for name in ("key", "status", "sha256", "tar")])
    with part.writing():
        with part.shard(0).writer(schema, ["jpg"]) as writer:
            for row in rows:
                writer.add(row)
        return whole.path, part.finish({}, shards=1)


def test_a_borrowing_dataset_borrows_features_and_outlives_their_owner(whole_and_part, capsys):
    whole, part = whole_and_part
    lender, features = extract(whole), extract(part)
    expected, fingerprint = arrays(lender), features.fingerprint

    assert "4 images are shared" in capsys.readouterr().err
    assert (borrowed(features), features.shards[0].tar_path.stat().st_size) == (4, 1024)
    assert verify(features.path) == []
    np.testing.assert_equal(expected | arrays(features), expected)

    shutil.rmtree(lender.path)
    remade = extract(part)
    assert (remade.path, borrowed(remade), remade.fingerprint) == (features.path, 0, fingerprint)
    np.testing.assert_equal(expected | arrays(remade), expected)


def test_a_lending_dataset_computes_only_the_rest(whole_and_part):
    whole, part = whole_and_part
    extract(part, precision="fp32")
    features = extract(whole, precision="fp32")
    assert (borrowed(features), features.manifest.counts["success"]) == (4, 6)
    lent = arrays(extract(part, precision="fp32"))
    np.testing.assert_equal(arrays(features) | lent, arrays(features))


def test_nothing_is_borrowed_from_another_extractor_or_for_other_bytes(whole_and_part, photos):
    whole, part = whole_and_part
    extract(whole, precision="fp32")
    assert not borrowed(extract(part, precision="fp32", grid=1))
    assert not borrowed(extract(part, precision="bf16"))
    assert not borrowed(extract(fetch(photos, image_size=32, workers=1), precision="fp32"))


def test_an_updated_dataset_s_features_follow_it(photos):
    dataset = fetch(photos, workers=1)
    extract(dataset)
    (photos / "0.jpg").unlink()
    Image.fromarray(noise(50, 50, 9)).save(photos / "1.jpg")
    fetch(photos, update=True, output=dataset, workers=1)

    features = extract(dataset)

    assert features.stored(["key", "sha256"]) == Artifact.open(dataset).stored(["key", "sha256"])
    assert (features.manifest.counts["success"], verify(features.path)) == (5, [])


def test_raw_patches_are_stored_as_bytes(photos, vltk):
    result = vltk(
        "extract", fetch(photos, workers=1), "--features", "patch", "--image-size", 64, "--patch-size", 16
    )
    first, *_ = sorted(arrays(Artifact.open(result.stdout.strip())).values(), key=len)
    assert (first.dtype, first.shape) == (np.uint8, (2 * 6, 3 * 16 * 16))
