"""FLAVA against transformers, and towers in the systems with two streams."""

import numpy as np
import pytest
import torch
import transformers as hf

from tests import made_up
from tests.convert import published
from tests.convert.published import LAYERS, PHOTOS, PLAIN_TEXTS, our_images, our_text
from tests.convert.test_towers import start
from tests.convert.test_whole_models import saved, strictly
from tests.made_up import padded
from tests.systems.oracles import as_images, assert_close
from vltk.stages.export import export
from vltk.stages.import_model import import_model
from vltk.train.saved import load_model


def publish(folder, kind):
    config = hf.FlavaConfig(
        text_config=LAYERS | {"vocab_size": len(published.WORDS)},
        image_config=LAYERS | {"image_size": 24, "patch_size": 8, "vocab_size": 11},
        multimodal_config=LAYERS | {"intermediate_size": 128},
        image_codebook_config={"hidden_size": 4, "vocab_size": 11},
        hidden_size=32,
        projection_dim=20,
    )
    square = {"height": 24, "width": 24}
    processor = hf.FlavaProcessor(
        hf.FlavaImageProcessor(size=square, crop_size=square), published.wordpiece()
    )
    published.save(folder, getattr(hf, kind)(config), processor)


@torch.no_grad()
def assert_same(ours, folder, kind):
    theirs = strictly(kind, folder)
    inputs = hf.AutoProcessor.from_pretrained(folder)(
        text=PLAIN_TEXTS, images=PHOTOS, padding=True, return_tensors="pt"
    )
    texts, images = ours.encode_text(our_text(ours)), ours.encode_images(our_images(ours))
    fused = ours.fuse(texts, images, np.arange(len(texts.values)), np.arange(len(images.values)))
    joint = getattr(theirs, "flava", theirs)(**inputs).multimodal_embeddings
    assert_close(fused.regions, joint[:, 1:11].flatten(0, 1))
    assert_close(fused.words, joint[:, 11:][inputs.attention_mask.bool()])
    if kind == "FlavaForPreTraining":
        expected = theirs(**inputs, input_ids_masked=inputs.input_ids, return_loss=False)
        assert_close(
            ours.match_head(fused.pooled) if "matching" in ours.objectives else None, expected.itm_logits
        )
        assert_close(
            ours.text_vectors(texts) @ ours.image_vectors(images).T, expected.contrastive_logits_per_text
        )


@pytest.mark.parametrize("kind", ["FlavaForPreTraining", "FlavaModel"])
def test_flava_goes_in_and_out(kind, tmp_path):
    publish(tmp_path / "theirs", kind)
    ours = load_model(imported := import_model(tmp_path / "theirs"))
    assert ("matching" in ours.ranks_by) == (kind == "FlavaForPreTraining")
    assert_same(ours, tmp_path / "theirs", kind)
    assert_same(ours, export(imported), "FlavaForPreTraining")


@torch.no_grad()
def test_flavas_six_losses_equal_those_of_transformers():
    towers = {
        f"{side}_{name}": size for side in ("text", "patch") for name, size in (("width", 32), ("heads", 4))
    }
    ours, batch = made_up.model("flava", **towers, codes=9, swap_half=True, word_share=0.4), made_up.batch()
    ours.fit_pixels(lambda: batch.visual)
    theirs = strictly("FlavaForPreTraining", export(saved(ours, "flava")))
    losses, corrupted = ours(batch), ours.corrupt(batch)

    words, pairs, colours = corrupted.words, corrupted.pairs, ours.vision_design.preprocessing
    labels = batch.text.with_values(batch.text.values.masked_fill(torch.from_numpy(~words.chosen), -100))
    seen, mask = padded(words.stream.select(pairs.texts))
    is_true, labels = torch.from_numpy(pairs.matched), padded(labels.select(pairs.texts), -100)[0]
    text = {"input_ids": seen, "input_ids_masked": seen, "attention_mask": mask.long(), "mlm_labels": labels}
    image = {
        "pixel_values": as_images(batch.visual["patches"], colours.mean, colours.std),
        "bool_masked_pos": torch.from_numpy(corrupted.regions.chosen).view(8, 9),
        "mim_labels": ours.codes(batch.visual["patches"].values).view(8, 9),
    }
    joint = theirs(**text, **image, itm_labels=is_true.long()).loss_info
    tokens, mask = padded(batch.text)
    whole = theirs(input_ids=tokens, input_ids_masked=tokens, attention_mask=mask.long(), **image).loss_info
    expected = {
        "mlm": joint.mmm_text,
        "region_class": joint.mmm_image,
        "matching": joint.itm,
        "contrastive": whole.global_contrastive,
        "mlm_alone": theirs(**{name: one[is_true] for name, one in text.items()}).loss_info.mlm,
        "region_alone": theirs(**image).loss_info.mim,
    }
    assert_close({name: ours.weight(name) * loss.mean for name, loss in losses.items()}, expected)


@torch.no_grad()
def test_meter_takes_a_roberta_and_clips_vision_tower_without_its_last_block(tmp_path):
    roberta = published.bert(tmp_path / "text", "Roberta", pad_token_id=0).roberta
    vision = published.clip(tmp_path / "vision").vision_model
    ours = start("meter", {"patch_layers": 1}, text_tower=tmp_path / "text", vision_tower=tmp_path / "vision")
    text, images = our_text(ours), our_images(ours)
    tokens, mask = padded(text)
    assert_close(
        ours.text_stack(ours.text_embedder(text)), roberta(tokens, mask.long()).last_hidden_state[mask]
    )
    pixels = hf.AutoProcessor.from_pretrained(tmp_path / "vision")(
        images=PHOTOS, return_tensors="pt"
    ).pixel_values
    expected = vision.post_layernorm(vision(pixels, output_hidden_states=True).hidden_states[1])
    assert_close(ours.patch_stack(ours.embed_patches(images)), expected.flatten(0, 1))


@torch.no_grad()
def test_vilbert_runs_the_layers_of_bert_before_its_first_bridge_alone(tmp_path):
    bert, ours = published.bert(tmp_path).bert, start("vilbert", text_tower=tmp_path, cross_layers=1)
    tokens, mask = padded(text := our_text(ours))
    assert_close(
        ours.encode_text(text).values,
        bert(tokens, mask.long(), output_hidden_states=True).hidden_states[1][mask],
    )
    assert_close(ours.text_stack.layers[1].widen.weight, bert.encoder.layer[1].intermediate.dense.weight)
