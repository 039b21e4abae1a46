"""The peers of benchmarks/pretrain_step.py: each gives a model, how to prepare its inputs, and its loss.

The inputs hold the very corruptions that vltk draws for the batch, padded only to its longest caption.
"""

import numpy as np
import torch
import torch.nn.functional as F
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

IGNORED = -100


def text_inputs(words, pairs):
    def padded(values, fill):
        stream = words.stream.with_values(values).select(pairs.texts)
        return pad_sequence(stream.values.split(stream.layout.lengths.tolist()), True, fill)

    chosen = torch.from_numpy(words.chosen).to(words.original.device)
    return {
        "input_ids": padded(words.stream.values, 0),
        "attention_mask": padded(torch.ones_like(words.original), 0),
        "labels": padded(torch.where(chosen, words.original, IGNORED), IGNORED),
    }


def pixels(batch, preset):
    """Normalised [images, 3, height, width]."""
    side, grid = preset.patch_size, preset.grid
    patches = batch.visual["patches"].values.view(-1, grid, grid, side, side, 3)
    return patches.permute(0, 5, 1, 3, 2, 4).reshape(-1, 3, grid * side, grid * side) / 127.5 - 1


def lxmert_inputs(ours, batch):
    corrupted = ours.train().corrupt(batch)
    regions, pairs = corrupted.regions, corrupted.pairs

    def tensor(array):
        return torch.from_numpy(array).to(batch.text.values.device)

    def by_image(values):
        return values.float().view(len(batch.places), -1, values.shape[1])

    labels = {"feat": (by_image(regions.original), tensor(regions.chosen).float())}
    for key, name in {"obj": "classes", "attr": "attributes"}.items():
        if name in batch.visual:
            confidence, label = by_image(batch.visual[name].values).max(2)
            labels[key] = label, confidence
    return text_inputs(corrupted.words, pairs) | {
        "visual_feats": by_image(regions.stream.values),
        "visual_pos": by_image(batch.visual["boxes"].values),
        "obj_labels": labels,
        "matched_label": tensor(pairs.matched).long(),
        "ans": tensor(np.where(pairs.matched, batch.answers, IGNORED)),
    }


def lxmert(ours):
    model = hf.LxmertForPreTraining(hf.LxmertConfig())
    return model, lambda batch: lxmert_inputs(ours, batch), lambda inputs: model(**inputs).loss


def visualbert(ours):
    model = hf.VisualBertForPreTraining(hf.VisualBertConfig(visual_embedding_dim=2048))

    def prepare(batch):
        corrupted, features = ours.train().corrupt(batch), batch.visual["features"].values
        text, regions = text_inputs(corrupted.words, corrupted.pairs), len(features) // len(batch.places)
        return text | {
            "labels": F.pad(text["labels"], (0, regions), value=IGNORED),
            "visual_embeds": features.float().unflatten(0, (-1, regions)),
            "visual_attention_mask": text["attention_mask"].new_ones(len(batch.places), regions),
            "sentence_image_labels": torch.from_numpy(corrupted.pairs.matched).long().to(features.device),
        }

    return model, prepare, lambda inputs: model(**inputs).loss


def vilt(ours):
    """transformers has no matching loss, so its pooler gets a classifier. Both passes share the patches."""
    model = hf.ViltForMaskedLM(hf.ViltConfig(hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1))
    model.matching = torch.nn.Linear(model.config.hidden_size, 2)

    def prepare(batch):
        masked, matched = (ours.train().corrupt(part) for part in ours.passes(batch))
        images = pixels(batch, ours.preset)
        texts = [text_inputs(one.words, one.pairs) for one in (masked, matched)]
        del texts[1]["labels"]
        return images, *texts, torch.from_numpy(matched.pairs.matched).long().to(images.device)

    def loss(inputs):
        images, masked, whole, matched = inputs
        vectors, mask, _ = model.vilt.embeddings.visual_embed(images, torch.ones_like(images[:, 0]), -1)
        seen = {"image_embeds": vectors, "pixel_mask": mask}
        pooled = model.vilt(**whole, **seen).pooler_output
        return model(**masked, **seen).loss + F.cross_entropy(model.matching(pooled), matched)

    return model, prepare, loss


def clip(ours, context=77):
    """open_clip pads every caption to `context` tokens."""
    import open_clip

    config = open_clip.get_model_config("ViT-B-32-quickgelu")
    config["text_cfg"] |= {"vocab_size": ours.tokenizer.size, "context_length": context}
    model, contrast = open_clip.CLIP(**config), open_clip.ClipLoss()

    def prepare(batch):
        tokens = pad_sequence(batch.text.values.split(batch.text.layout.lengths.tolist()), True)
        return pixels(batch, ours.preset), F.pad(tokens, (0, context - tokens.shape[1]))

    return model, prepare, lambda inputs: contrast(*model(*inputs))


PEERS = {"lxmert": lxmert, "visualbert": visualbert, "vilt": vilt, "clip": clip}
