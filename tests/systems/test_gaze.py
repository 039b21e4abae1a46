"""The attention that reports show."""

import numpy as np
import pytest
import torch

from tests import made_up
from vltk.batches.streams import ORIGIN, Stream
from vltk.nn.attention import Attention
from vltk.systems import SYSTEMS
from vltk.systems.gaze import gaze_of, traced

FUSING = [arch for arch, entry in SYSTEMS.items() if entry.load().SYSTEM.fuses]
WITHOUT = ["b2t2"]  # its picture is added to words
TEXT_FIRST = ["dall-e"]


def pair():
    batch = made_up.batch(captions=["a red dog runs"], equal_sizes=True)
    return batch.text, batch.visual


@torch.no_grad()
@pytest.mark.parametrize("arch", ["lxmert", "uniter"])
def test_the_weights_are_those_of_torch_s_own_attention(arch):
    model, (text, visual) = made_up.model(arch).eval(), pair()
    texts, images = model.encode_text(text), model.encode_images(visual)
    words, regions, inputs = len(texts.values), len(images.values), {}
    layers = model.fusion.layers if arch == "lxmert" else model.stack.layers
    attentions = [layer.cross if arch == "lxmert" else layer.attention for layer in layers]
    for one in attentions:
        one.qkv.register_forward_pre_hook(
            lambda module, given: inputs.setdefault(module, []).append(given[0])
        )
    found, expected = gaze_of(model, text, visual), []
    for one in attentions:
        oracle = torch.nn.MultiheadAttention(32, 4)
        oracle.in_proj_weight, oracle.in_proj_bias = one.qkv.weight, one.qkv.bias
        if arch == "lxmert":
            asking, read = inputs[one.qkv][0][:words], inputs[one.qkv][1][:regions]
        else:  # the regions, and then the words
            read = inputs[one.qkv][0][: regions + words]
            asking = read[regions:]
        expected.append(oracle(asking, read, read)[1][:, regions - 6 : regions])
    assert (found.layers, found.is_reversed) == (len(layers), False)
    np.testing.assert_allclose(found.weights, torch.stack(expected).mean(0), atol=1e-6)


@pytest.mark.parametrize("arch", FUSING)
def test_every_fusion_system_says_where_its_words_look(arch):
    model, (text, visual) = made_up.model(arch).eval(), pair()
    found = gaze_of(model, text, visual)
    assert (found is None) == (arch in WITHOUT)
    if found:
        assert found.weights.shape == (len(text.values), len(model.region_boxes(visual).values))
        assert found.is_reversed == (arch in TEXT_FIRST) and found.weights[1:-1].sum(1).all()
        assert found.weights.sum(0 if found.is_reversed else 1).max() < 1 + 1e-5


@torch.no_grad()
@pytest.mark.parametrize("arch", [arch for arch in FUSING if arch not in WITHOUT])
def test_a_row_is_traced_to_the_word_or_region_that_it_came_from(arch, monkeypatch):
    """With nothing mixed, a change to one input reaches only its own rows."""
    model, (text, visual) = made_up.model(arch).eval(), pair()
    words, regions, seen = len(text.values), len(model.region_boxes(visual).values), []
    texts, images = traced(model.encode_text(text), model.encode_images(visual), words, regions)

    def mix(self, queries, keys, bias=None):
        seen.append((keys.grid.layout.marks.get(ORIGIN), keys.values[: keys.grid.tokens]))
        return queries.values.new_zeros(len(queries.values), self.out.in_features)

    def keys_with_another(origin):
        seen.clear()
        sides = []
        for side in (texts, images):
            values, is_chosen = side.values.clone(), torch.from_numpy(side.layout.marks[ORIGIN] == origin)
            values[is_chosen] += torch.randn(values.shape[1]) if values.is_floating_point() else 1
            sides.append(Stream(values, side.layout))
        model.fuse(*sides, np.arange(words), images.layout.tails(np.array([regions])))
        return [one for one in seen if one[0] is not None]

    monkeypatch.setattr(Attention, "mix", mix)
    plain = keys_with_another(10**6)
    for origin in (3, -min(2, regions), -regions):
        changed = [
            set(marks[(before - after).abs().amax(1) > 1e-4])
            for (marks, before), (_, after) in zip(plain, keys_with_another(origin), strict=True)
        ]
        assert set().union(*changed) == {origin}
