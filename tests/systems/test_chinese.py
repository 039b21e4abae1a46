"""Captions with no spaces, through a published text tower and through a tokenizer built from them."""

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoTokenizer

from tests.convert.published import our_images
from vltk.stages.fetch import fetch
from vltk.stages.pretrain import pretrain
from vltk.train.saved import load_model

TOWER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
COLOURS = {"红": (220, 30, 30), "绿": (30, 180, 30), "蓝": (30, 30, 220), "黄": (220, 220, 30)}
TRAINED, NEW = ["一张{}色的图片", "这张照片是{}色的。", "{}色"], "图片是{}色的"


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colours")
    for shade in range(9):
        for name, colour in COLOURS.items():
            Image.new("RGB", (32, 32), tuple(one + 3 * shade for one in colour)).save(
                folder / f"{name}{shade}.png"
            )
            (folder / f"{name}{shade}.txt").write_text(TRAINED[shade % 3].format(name), "utf-8")
    return fetch(folder, output=tmp_path_factory.mktemp("dataset"), workers=1)


@pytest.mark.parametrize(
    "text", [{}, {"text_tower": TOWER, "text_layers": 1, "rates": "text_embedder:0"}], ids=["own", "tower"]
)
def test_colours_are_learned_from_chinese_captions(text, dataset):
    settings = text | {"image_size": 32}
    options = {"arch": "align", "size": "tiny", "steps": 40, "batch_size": 16, "workers": 1}
    model = load_model(pretrain(dataset, **options, settings=settings))
    captions = [NEW.format(name) for name in COLOURS]
    tokens = model.tokenizer.encode(captions, 20)
    if text:
        assert (
            tokens.values.tolist()
            == np.concatenate(AutoTokenizer.from_pretrained(TOWER)(captions).input_ids).tolist()
        )
    else:
        assert [model.tokenizer.backend.id_to_token(one) for one in tokens.values[1:7]] == list(captions[0])
    with torch.no_grad():
        images = model.encode_images(
            our_images(model, [np.full((32, 32, 3), one, np.uint8) for one in COLOURS.values()])
        )
        assert model.similarity(model.encode_text(tokens), images).argmax(1).tolist() == [0, 1, 2, 3]
