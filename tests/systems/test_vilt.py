import numpy as np
import pytest
import torch
from transformers import ViltConfig, ViltModel

from tests import made_up
from tests.made_up import TOKENIZER, padded
from tests.systems.oracles import Ties, as_images, assert_close
from vltk.systems.grids.vilt import HALF


def tie(ours, theirs):
    ties, embeddings, patches = Ties(), theirs.embeddings, ours.patch_embedder
    ties.bert_embedder(ours.text_embedder, embeddings.text_embeddings)
    ties.patch_projection(patches.project, embeddings.patch_embeddings.projection)
    ties.parameter(patches.class_token.weight, embeddings.cls_token)
    ties.parameter(
        patches.positions.weight, embeddings.position_embeddings, arrange=lambda table: table[0, 1:]
    )
    ties.module(ours.modalities, embeddings.token_type_embeddings)
    for layer, other in zip(ours.stack.layers, theirs.encoder.layer, strict=True):
        inner = other.attention.attention
        ties.layer(
            layer,
            (inner.query, inner.key, inner.value),
            other.attention.output.dense,
            other.layernorm_before,
            other.intermediate.dense,
            other.output.dense,
            other.layernorm_after,
        )
    ties.module(ours.stack.final_norm, theirs.layernorm)
    ties.module(ours.match_head.pooler, theirs.pooler.dense)
    ties.copy(theirs)
    patches.class_token.weight += embeddings.position_embeddings[
        0, 0
    ]  # one vector does the work of their two


@pytest.mark.parametrize("trained_size", [12, 20], ids=["same grid", "stretched grid"])
@torch.no_grad()
def test_states_equal_those_of_transformers(trained_size):
    ours, batch = made_up.model("vilt", image_size=trained_size).eval(), made_up.batch()
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 3}
    config = ViltConfig(
        vocab_size=TOKENIZER.size, image_size=trained_size, patch_size=4, layer_norm_eps=1e-6, **sizes
    )
    theirs = ViltModel(config).eval()
    tie(ours, theirs)

    ids, mask = padded(batch.text)
    expected = theirs(ids, mask.long(), pixel_values=as_images(batch.visual["patches"], HALF, HALF))
    fused = ours.fuse(
        ours.encode_text(batch.text), ours.encode_images(batch.visual), np.arange(int(mask.sum()))
    )
    assert_close(fused.words, expected.last_hidden_state[:, : ids.shape[1]][mask])
    assert_close(fused.pooled, expected.pooler_output)


@pytest.mark.parametrize(
    ("given", "fitted"),
    [((480, 640), (384, 512)), ((300, 1200), (160, 608)), ((500, 333), (576, 384)), ((2, 900), (32, 608))],
)
def test_images_keep_their_proportions_in_whole_patches(given, fitted):
    model = made_up.model("vilt", image_size=384, patch_size=32)
    assert model.fit_image(np.zeros((*given, 3), np.uint8)).shape[:2] == fitted
