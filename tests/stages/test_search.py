import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import vltk as toolkit
from vltk.errors import UsageError, VltkError
from vltk.store.artifact import Artifact

EXACT = {"precision": "fp32", "workers": 1}
TINY = {"size": "tiny", "steps": 2, "batch_size": 8, **EXACT}
CLIP = {"width": 32, "text_width": 32, "layers": 1, "text_layers": 1, "image_size": 32}
TEXT = "a red circle"


def draw(folder, numbers):
    folder.mkdir(exist_ok=True)
    for number in numbers:
        pixels = np.random.default_rng(number).integers(0, 256, (3, 4, 3), np.uint8)
        Image.fromarray(pixels).resize((80, 60)).save(folder / f"{number % 100}.png")
    return folder


def embed(dataset, model, **options):
    return toolkit.extract(dataset, features="embedding", model=model, **EXACT, **options)


@pytest.fixture(scope="module")
def album(shapes, tmp_path_factory):
    """Photos with no captions, in two shards or more."""
    folder = tmp_path_factory.mktemp("album")
    model = toolkit.pretrain(shapes.dataset, arch="clip", settings=CLIP, output=folder / "model", **TINY)
    photos = draw(folder / "photos", range(12))
    for limit in (5, 12):
        dataset = toolkit.fetch(photos, limit=limit, output=folder / "dataset", workers=1)
    vectors = embed(dataset, model, output=folder / "vectors")
    return SimpleNamespace(folder=folder, model=model, photos=photos, dataset=dataset, vectors=vectors)


@pytest.fixture(scope="module")
def fusion(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fusion")
    return toolkit.pretrain(shapes.features, arch="lxmert", settings={"width": 32}, output=folder, **TINY)


def by_prediction(model, photos):
    rows = toolkit.predict(model, photos, text=TEXT, **EXACT)
    return sorted(
        ((row["prediction"], photo.name) for row, photo in zip(rows, photos, strict=True)), reverse=True
    )


def test_a_text_finds_the_users_own_files_in_the_order_of_the_models_scores(album):
    assert len(Artifact.open(album.vectors).shards) > 1
    found = toolkit.search(album.vectors, text=TEXT, top=50, **EXACT)
    logits, names = zip(*by_prediction(album.model, sorted(album.photos.iterdir())), strict=True)
    assert [row["path"] for row in found] == list(names)
    scale = toolkit.load_model(album.model).contrast_head.scale.item()
    assert [row["score"] for row in found] == pytest.approx(np.array(logits) / scale, abs=1e-3)
    assert toolkit.search(album.vectors, text=TEXT, top=3, **EXACT) == found[:3]


def test_a_photo_finds_itself(album):
    photos = [album.photos / name for name in ("3.png", "11.png")]
    found = toolkit.search(album.vectors, image=photos, top=1, **EXACT)
    assert [(row["query"], row["id"]) for row in found] == [(str(one), one.name) for one in photos]
    assert [row["score"] for row in found] == pytest.approx([1, 1], abs=1e-3)


def test_an_update_adds_its_vectors_and_hides_those_it_replaced(album, tmp_path):
    photos = draw(tmp_path / "photos", range(4))
    vectors = embed(toolkit.fetch(photos, workers=1), album.model)
    first = (vectors / "00000.tar").stat().st_mtime_ns
    draw(photos, [101, 4])
    (photos / "2.png").unlink()
    assert embed(toolkit.fetch(photos, update=True, workers=1), album.model) == vectors
    assert (vectors / "00000.tar").stat().st_mtime_ns == first
    found = toolkit.search(vectors, image=photos / "1.png", **EXACT)
    assert sorted(row["path"] for row in found) == ["0.png", "1.png", "3.png", "4.png"]
    assert (found[0]["path"], found[0]["score"]) == ("1.png", pytest.approx(1, abs=1e-3))


def test_a_fusion_model_reranks_what_it_cannot_embed(album, fusion):
    with pytest.raises(UsageError, match=r"contrastive_weight=1.*--rerank"):
        embed(album.dataset, fusion)
    listed = [album.photos / row["path"] for row in toolkit.search(album.vectors, text=TEXT, top=4, **EXACT)]
    found = toolkit.search(album.vectors, text=TEXT, top=3, rerank=fusion, shortlist=4, **EXACT)
    expected = by_prediction(fusion, listed)[:3]
    assert [(row["score"], row["path"]) for row in found] == [
        (pytest.approx(s, abs=1e-5), n) for s, n in expected
    ]


def test_a_region_model_with_a_contrastive_head_embeds_its_stored_features(shapes, workspace):
    settings = {"width": 32, "contrastive_weight": 1}
    model = toolkit.pretrain(shapes.features, arch="lxmert", settings=settings, **TINY)
    vectors = embed(shapes.dataset, model)
    assert embed(shapes.features, model) == vectors and not list(workspace.glob("*-region-????????"))
    row, data = next(Artifact.open(shapes.dataset).shards[0].members("jpg"))
    (workspace / "query.jpg").write_bytes(data)
    [found] = toolkit.search(vectors, image=workspace / "query.jpg", top=1, **EXACT)
    assert (found["id"], found["caption"]) == (row["source_id"], row["caption"])
    assert len(toolkit.search(vectors, text=TEXT, rerank=model, **EXACT)) == 10


def test_the_model_is_found_in_a_moved_workspace_and_no_other_will_do(album, fusion, tmp_path):
    model = shutil.copytree(album.model, tmp_path / "old" / "model")
    dataset = toolkit.fetch(album.photos, limit=3, output=tmp_path / "old" / "dataset", workers=1)
    embed(dataset, model, output=tmp_path / "old" / "vectors")
    moved = (tmp_path / "old").rename(tmp_path / "new")
    found = toolkit.search(moved / "vectors", text=TEXT)
    shutil.rmtree(moved / "model")
    with pytest.raises(VltkError, match="name it with --model"):
        toolkit.search(moved / "vectors", text=TEXT)
    assert toolkit.search(moved / "vectors", text=TEXT, model=album.model) == found
    with pytest.raises(UsageError, match="not the model that made these vectors"):
        toolkit.search(moved / "vectors", text=TEXT, model=fusion)


def test_other_features_are_refused(shapes):
    with pytest.raises(UsageError, match="--features embedding --model MODEL"):
        toolkit.search(shapes.features, text=TEXT)


def test_the_command_reads_a_pipe(vltk, album):
    printed = vltk("search", "--text", TEXT, "--top", 2, "--json", piped=str(album.vectors)).stdout
    assert [(row["query"], row["rank"]) for row in json.loads(printed)] == [(TEXT, 1), (TEXT, 2)]
