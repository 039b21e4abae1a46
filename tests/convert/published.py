"""Small random transformers models, saved as their publishers save them, and raw input for both libraries."""

import string

import numpy as np
import torch
import transformers as hf

from vltk.batches.streams import Stream

TEXTS = ["A red dog runs on the grass.", "cats", "The [MASK] dog's <|endoftext|> under water!"]
PLAIN_TEXTS = TEXTS[:2]
PHOTOS = [np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8) for size in [(37, 58), (61, 44)]]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "dog", "the", *string.ascii_lowercase, *".!'"]
WORDS += [f"##{letter}" for letter in string.ascii_lowercase]
LAYERS = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_hidden_layers": 2}


def wordpiece():
    return hf.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)})


def byte_pairs():
    letters = string.ascii_lowercase + string.punctuation
    pieces = [
        *letters,
        *(f"{one}</w>" for one in letters),
        "do",
        "dog</w>",
        "<|startoftext|>",
        "<|endoftext|>",
    ]
    return hf.CLIPTokenizer(
        vocab={one: i for i, one in enumerate(pieces)}, merges=[("d", "o"), ("do", "g</w>")]
    )


@torch.no_grad()
def save(folder, model, *companions):
    """Stirred, so that no gain is one and no bias zero."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    for name, statistics in model.named_buffers():
        if "running" in name:
            statistics += 0.2 * torch.rand_like(statistics)
    for part in (model, *companions):
        part.save_pretrained(folder)
    return model.eval()


def bert(folder, kind="Bert", **settings):
    config = hf.AutoConfig.for_model(kind.lower(), **LAYERS | {"vocab_size": len(WORDS)} | settings)
    return save(folder, getattr(hf, f"{kind}ForMaskedLM")(config), wordpiece())


def vision(folder, config):
    colours = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
    processor = hf.ViTImageProcessor(size={"height": 32, "width": 32}, **colours)
    return save(folder, hf.AutoModel.from_config(config), processor)


def vit(folder):
    return vision(folder, hf.ViTConfig(**LAYERS, image_size=32, patch_size=8))


def resnet(folder):
    return vision(folder, hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]))


def clip(folder, activation="quick_gelu"):
    tokenizer, tower = byte_pairs(), LAYERS | {"hidden_act": activation}
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": 2, "bos_token_id": 0}  # as in OpenAI's configs
    config = hf.CLIPConfig(
        text_config=tower | tokens,
        vision_config=tower | {"hidden_size": 48, "image_size": 24, "patch_size": 8},
        projection_dim=20,
    )
    pixels = hf.CLIPImageProcessor(size={"shortest_edge": 27}, crop_size={"height": 24, "width": 24})
    return save(folder, hf.CLIPModel(config), hf.CLIPProcessor(pixels, tokenizer))


def vilt(folder, kind="ForImageAndTextRetrieval", change=lambda model: None, **settings):
    model = getattr(hf, f"Vilt{kind}")(
        hf.ViltConfig(**LAYERS, vocab_size=len(WORDS), image_size=24, patch_size=8, **settings)
    )
    change(model)
    pixels = hf.ViltImageProcessor(size={"shortest_edge": 32}, size_divisor=16)
    return save(folder, model, hf.ViltProcessor(pixels, wordpiece()))


def lxmert(folder, kind="ForPreTraining", features=24, **settings):
    sizes = {name: size for name, size in LAYERS.items() if name != "num_hidden_layers"}
    labels = {"num_qa_labels": 3, "num_object_labels": 7, "num_attr_labels": 5} | settings
    config = hf.LxmertConfig(
        **sizes, **labels, vocab_size=len(WORDS), l_layers=2, r_layers=1, x_layers=2, visual_feat_dim=features
    )
    return save(folder, getattr(hf, f"Lxmert{kind}")(config), wordpiece())


def our_text(model, texts=PLAIN_TEXTS):
    return model.tokenizer.encode(texts, model.preset.max_tokens)


def our_images(model, photos=PHOTOS):
    side, patches, cells = model.preset.patch_size, [], []
    for image in map(model.fit_image, photos):
        rows, columns = image.shape[0] // side, image.shape[1] // side
        patches.append(image.reshape(rows, side, columns, -1).swapaxes(1, 2).reshape(rows * columns, -1))
        grid = np.meshgrid(np.linspace(0, 1, columns), np.linspace(0, 1, rows))
        cells.append(np.stack(grid, -1).reshape(-1, 2).astype(np.float32))
    return {"patches": Stream.pack(patches), "cells": Stream.pack(cells)}
