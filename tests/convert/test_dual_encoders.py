"""Imported dual encoders, from raw text and photos to logits and losses, against their own libraries."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
import torch
import transformers as hf
from PIL import Image

from tests import made_up
from tests.convert import published
from tests.convert.published import LAYERS, PHOTOS, PLAIN_TEXTS, WORDS, our_images, our_text
from tests.systems.oracles import assert_close
from vltk.errors import UsageError
from vltk.stages.export import export
from vltk.stages.import_model import import_model, is_model
from vltk.stages.pretrain import pretrain
from vltk.train.saved import load_model

PICTURES = list(map(Image.fromarray, PHOTOS))
OPEN_CLIP = {
    "embed_dim": 20,
    "vision_cfg": {"image_size": 24, "layers": 2, "width": 48, "head_width": 12, "patch_size": 8},
    "text_cfg": {"context_length": 20, "width": 16, "heads": 2, "layers": 2, "mlp_ratio": 2.5},
}


def align(folder):
    stages = {"kernel_sizes": [3, 5], "in_channels": [32, 16], "out_channels": [16, 24], "strides": [1, 2]}
    stages |= {"num_block_repeats": [1, 2], "expand_ratios": [1, 6], "depth_coefficient": 1.0}
    config = hf.AlignConfig(
        text_config=LAYERS | {"vocab_size": len(WORDS)},
        vision_config=stages | {"width_coefficient": 1.0, "initializer_range": 0.3},
        projection_dim=24,
        temperature_init_value=0.5,
    )
    pixels = hf.EfficientNetImageProcessor(
        size={"height": 35, "width": 35},
        crop_size={"height": 29, "width": 29},
        do_center_crop=True,
        rescale_factor=1 / 127.5,
        rescale_offset=True,
        do_normalize=False,
        include_top=False,
    )
    return (
        published.save(folder, hf.AlignModel(config), pixels, published.wordpiece()),
        pixels,
        {"padding": True},
    )


def siglip(folder):
    pieces = ["<pad>", "</s>", "<unk>", "▁", "▁dog", *"Aabcdefghijklmnopqrstuvwxyz."]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 2))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="</s>", model_input_names=["input_ids"]
    )
    tokens = {
        "vocab_size": len(pieces),
        "max_position_embeddings": 40,
        "bos_token_id": None,
        "eos_token_id": 1,
    }
    config = hf.SiglipConfig(
        text_config=LAYERS | tokens | {"projection_size": 48},
        vision_config=LAYERS | {"hidden_size": 48, "image_size": 27, "patch_size": 8},
    )
    model, pixels = hf.SiglipModel(config), hf.SiglipImageProcessor(size={"height": 27, "width": 27})
    model.logit_scale.data.fill_(4.8)  # past CLIP's limit, as in the released weights
    return (
        published.save(folder, model, pixels, tokenizer),
        pixels,
        {"padding": "max_length", "max_length": 40},
    )


def logits_of(model):
    return model.similarity(model.encode_text(our_text(model)), model.encode_images(our_images(model)))


@pytest.mark.parametrize("publish", [align, siglip])
def test_logits_and_loss_equal_those_of_transformers(publish, tmp_path, shapes):
    torch.manual_seed(0)
    theirs, processor, padding = publish(tmp_path / "theirs")
    tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(tmp_path / "theirs")
    inputs = {
        **tokenizer(PLAIN_TEXTS, return_tensors="pt", **padding),
        **processor(PICTURES, return_tensors="pt"),
    }
    expected = theirs(**inputs, return_loss=True)

    ours = load_model(folder := import_model(tmp_path / "theirs"))
    text = our_text(ours)
    batch = replace(made_up.batch(2), text=text, tokens=text.values.numpy(), visual=our_images(ours))
    assert expected.logits_per_text.diff().abs().min() > 1e-3  # or the photos would not be put to the test
    assert_close(logits_of(ours), expected.logits_per_text)
    assert_close(ours.total(ours(batch)), expected.loss)

    further = pretrain(shapes.dataset, arch=publish.__name__, init=folder, steps=2, batch_size=4, workers=1)
    assert not torch.equal(logits_of(load_model(further)), logits_of(ours))
    with pytest.raises(UsageError, match="does not write it"):
        export(folder)


@pytest.fixture(scope="module")
def open_clip():
    return pytest.importorskip("open_clip")


def publish_with_open_clip(open_clip, folder, config):
    """As on the Hub, where its own tokenizer lies beside it in transformers' form."""
    from open_clip.push_to_hf_hub import save_for_hf

    torch.manual_seed(0)
    sizes = {name: value for name, value in config.items() if name != "custom_text"}
    model = (open_clip.CustomTextCLIP if config.get("custom_text") else open_clip.CLIP)(**sizes)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.visual.image_mean, model.visual.image_std = (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)
    own = open_clip.SimpleTokenizer(context_length=20)
    ends = {"<start_of_text>": "<|startoftext|>", "<end_of_text>": "<|endoftext|>"}
    vocabulary = {ends.get(piece, piece): number for piece, number in own.encoder.items()}
    save_for_hf(
        model, hf.CLIPTokenizer(vocabulary, list(own.bpe_ranks)), config, folder, safe_serialization=True
    )
    return own


@pytest.mark.parametrize("variant", [{}, {"quick_gelu": True, "custom_text": True}])
@torch.no_grad()
def test_an_open_clip_checkpoint_gives_open_clips_logits(open_clip, variant, tmp_path):
    tokenize = publish_with_open_clip(open_clip, tmp_path / "theirs", OPEN_CLIP | variant)
    theirs, _, transform = open_clip.create_model_and_transforms(f"local-dir:{tmp_path / 'theirs'}")
    _, expected = theirs.eval().get_logits(torch.stack(list(map(transform, PICTURES))), tokenize(PLAIN_TEXTS))
    assert is_model(tmp_path / "theirs")
    assert_close(logits_of(load_model(import_model(tmp_path / "theirs"))), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"pool_type": "avg"}, "it sets pool_type"), ({"layers": [3, 4, 6, 3]}, "a ResNet")],
)
def test_open_clips_other_towers_are_refused(change, message, tmp_path):
    config = OPEN_CLIP | {"vision_cfg": OPEN_CLIP["vision_cfg"] | change}
    (folder := tmp_path / "theirs").mkdir()
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    (folder / "open_clip_model.safetensors").touch()
    with pytest.raises(UsageError, match=message):
        import_model(folder)


@pytest.mark.parametrize("arch", ["align", "brivl"])
def test_a_convolutional_system_starts_from_any_towers(arch, shapes, tmp_path):
    theirs = published.resnet(tmp_path / "resnet")
    published.bert(tmp_path / "electra", "Electra")
    settings = {
        "vision_tower": tmp_path / "resnet",
        "text_tower": tmp_path / "electra",
        "rates": "vision_tower:0",
    }
    options = {"arch": arch, "size": "tiny", "steps": 2, "batch_size": 4, "workers": 1}
    ours = load_model(pretrain(shapes.dataset, **options, settings=settings))
    for network in (one.network for name, one in ours.named_modules() if name.endswith("convolutions")):
        torch.testing.assert_close(network.state_dict(), theirs.state_dict())
    assert np.isfinite(logits_of(ours).detach().numpy()).all()
    published.vit(tmp_path / "vit")
    with pytest.raises(UsageError, match="must be convolutional"):
        pretrain(shapes.dataset, **options, settings={"vision_tower": tmp_path / "vit"})
