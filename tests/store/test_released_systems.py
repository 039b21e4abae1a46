"""Each released system is still built with the same weights from its stored settings, and computes the same.

`format-2-systems.json` holds what `record` gave at commit 797b890 for each `made_up.model`.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from tests import made_up
from vltk.train.saved import Config

RECORDS = json.loads(Path(__file__).with_name("format-2-systems.json").read_bytes())


@torch.no_grad()
def record(arch, preset):
    model = Config(arch, "tiny", preset, made_up.DATA, None).build(made_up.TOKENIZER).eval()
    shapes = sorted((name, list(tensor.shape)) for name, tensor in model.state_dict().items())
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            noise = np.random.RandomState(zlib.crc32(name.encode())).uniform(-0.3, 0.3, tensor.shape)
            tensor.copy_(torch.as_tensor(noise) + (tensor.ndim == 1 and not name.endswith("bias")))
    batch = made_up.batch(4)
    encoded = model.encode_text(batch.text), model.encode_images(batch.visual)
    outputs = model.pair_scores(*encoded) if model.ranks_by else model.fuse(*encoded).pooled[:, 0]
    return {
        "preset": preset,
        "shapes": zlib.crc32(json.dumps(shapes).encode()),
        "outputs": outputs.tolist(),
    }


@pytest.mark.parametrize("arch", RECORDS)
def test_a_stored_model_is_rebuilt_as_it_was(arch):
    then = RECORDS[arch]
    now = record(arch, then["preset"])
    assert now["shapes"] == then["shapes"]
    assert now["outputs"] == pytest.approx(then["outputs"], rel=1e-3, abs=1e-4)
