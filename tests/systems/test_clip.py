import numpy as np
import torch
from transformers import CLIPConfig, CLIPModel

from tests import made_up
from tests.made_up import TOKENIZER, padded
from tests.systems.oracles import Ties, as_images, assert_close
from vltk.systems.designs import Design
from vltk.systems.dual.clip import DEVIATION, MEAN


def tie(ours, theirs):
    ties, text, vision = Ties(), theirs.text_model, theirs.vision_model
    ties.module(ours.text_embedder.words, text.embeddings.token_embedding)
    ties.module(ours.text_embedder.positions, text.embeddings.position_embedding)
    patches, positions = ours.patch_embedder, vision.embeddings.position_embedding.weight
    ties.patch_projection(patches.project, vision.embeddings.patch_embedding)
    ties.parameter(patches.class_token.weight, vision.embeddings.class_embedding)
    ties.parameter(patches.positions.weight, positions, arrange=lambda table: table[1:])
    ties.module(ours.patch_norm, vision.pre_layrnorm)
    layers = [*ours.text_stack.layers, *ours.patch_stack.layers]
    for layer, other in zip(layers, [*text.encoder.layers, *vision.encoder.layers], strict=True):
        attention, mlp = other.self_attn, other.mlp
        qkv = attention.q_proj, attention.k_proj, attention.v_proj
        ties.layer(layer, qkv, attention.out_proj, other.layer_norm1, mlp.fc1, mlp.fc2, other.layer_norm2)
    ties.module(ours.text_stack.final_norm, text.final_layer_norm)
    ties.module(ours.patch_stack.final_norm, vision.post_layernorm)
    ties.module(ours.contrast_head.text, theirs.text_projection)
    ties.module(ours.contrast_head.vision, theirs.visual_projection)
    ties.parameter(ours.contrast_head.log_scale, theirs.logit_scale)
    ties.copy(theirs)
    with torch.no_grad():
        patches.class_token.weight += positions[0]  # one vector does the work of their two
    return ties


def test_logits_loss_and_gradients_equal_those_of_transformers():
    ours, batch = made_up.model("clip", text_width=32, text_heads=4), made_up.batch()
    tower = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
    tokens = {
        "vocab_size": TOKENIZER.size,
        "eos_token_id": TOKENIZER.end_id,
        "bos_token_id": TOKENIZER.start_id,
    }
    vision = tower | {"image_size": 12, "patch_size": 4}
    theirs = CLIPModel(CLIPConfig(text_config=tower | tokens, vision_config=vision, projection_dim=32))
    ties = tie(ours, theirs)

    pixels = as_images(batch.visual["patches"], MEAN, DEVIATION)
    expected = theirs(input_ids=padded(batch.text)[0], pixel_values=pixels, return_loss=True)
    expected.loss.backward()
    total = ours.total(ours(batch))
    total.backward()

    assert_close(
        ours.similarity(ours.encode_text(batch.text), ours.encode_images(batch.visual)),
        expected.logits_per_text,
    )
    assert_close(total, expected.loss)
    ties.assert_equal_gradients(ours)


def test_an_image_is_cropped_to_its_central_square():
    wide = np.zeros((30, 90, 3), np.uint8)
    wide[:, 30:60] = 200
    model = made_up.model("clip")
    assert np.array_equal(model.fit_image(wide)[:, 2:-2], np.full((12, 8, 3), 200))
    model.design = Design(crops_first=True)
    assert np.array_equal(model.fit_image(wide), np.full((12, 12, 3), 200))
