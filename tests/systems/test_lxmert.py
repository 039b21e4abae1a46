from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import LxmertConfig, LxmertForPreTraining

from tests import made_up
from tests.made_up import DATA, TOKENIZER, padded
from tests.systems.oracles import Ties, assert_close
from vltk.batches.loader import NO_ANSWER
from vltk.objectives.pairs import Pairs
from vltk.systems.system import DataShape
from vltk.systems.two_streams.lxmert import PRESETS, Lxmert

IGNORED = -100


def tie(ours, theirs):
    ties, encoder = Ties(), theirs.lxmert.encoder
    ties.bert_embedder(ours.text_embedder, theirs.lxmert.embeddings)
    ties.module(ours.region_embedder.features, encoder.visn_fc.visn_fc)
    ties.module(ours.region_embedder.features_norm, encoder.visn_fc.visn_layer_norm)
    ties.module(ours.region_embedder.boxes, encoder.visn_fc.box_fc)
    ties.module(ours.region_embedder.boxes_norm, encoder.visn_fc.box_layer_norm)
    single = [*ours.text_stack.layers, *ours.region_stack.layers]
    for layer, other in zip(single, [*encoder.layer, *encoder.r_layers], strict=True):
        ties.bert_layer(layer, other.attention, other.intermediate, other.output)
    for layer, other in zip(ours.fusion.layers, encoder.x_layers, strict=True):
        cross = other.visual_attention
        ties.module(layer.cross.qkv, cross.att.query, cross.att.key, cross.att.value)
        ties.module(layer.cross.out, cross.output.dense)
        ties.module(layer.around_cross.norm, cross.output.LayerNorm)
        ties.bert_layer(layer.own[0], other.lang_self_att, other.lang_inter, other.lang_output)
        ties.bert_layer(layer.own[1], other.visn_self_att, other.visn_inter, other.visn_output)
    ties.transform(ours.word_head.transform, theirs.cls.predictions.transform)
    ties.parameter(ours.word_head.bias, theirs.cls.predictions.bias)
    ties.module(ours.match_head.pooler, theirs.lxmert.pooler.dense)
    ties.module(ours.match_head.classifier, theirs.cls.seq_relationship)
    ties.transform(ours.region_transform, theirs.obj_predict_head.transform)
    for name, key in {"region_class": "obj", "region_attribute": "attr", "region_feature": "feat"}.items():
        ties.module(ours.region_heads[name], theirs.obj_predict_head.decoder_dict[key])
    answer = theirs.answer_head.logit_fc
    ties.module(ours.answer_head[0].dense, answer[0])
    ties.module(ours.answer_head[0].norm, answer[2])
    ties.module(ours.answer_head[1], answer[3])
    return ties


@pytest.fixture(scope="module")
def twins():
    """Our model and transformers', at the published depth and with the same weights."""
    ours = Lxmert(replace(PRESETS["base"], width=32, heads=4, dropout=0.0), TOKENIZER, DATA)
    config = LxmertConfig(
        vocab_size=TOKENIZER.size,
        hidden_size=32,
        num_attention_heads=4,
        intermediate_size=128,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        visual_feat_dim=DATA.widths["features"],
        num_object_labels=DATA.widths["classes"],
        num_attr_labels=DATA.widths["attributes"],
        num_qa_labels=len(DATA.answers),
        visual_loss_normalizer=1 / 0.15,  # the authors' value, which transformers rounds to 6.67
    )
    torch.manual_seed(0)
    theirs = LxmertForPreTraining(config)
    ties = tie(ours, theirs)
    ties.copy(theirs)
    return SimpleNamespace(ours=ours, theirs=theirs, ties=ties)


def their_inputs(text, features, boxes):
    (ids, text_mask), (features, region_mask) = padded(text), padded(features)
    masks = {"attention_mask": text_mask, "visual_attention_mask": region_mask}
    return {"input_ids": ids, "visual_feats": features, "visual_pos": padded(boxes)[0], **masks}


def test_losses_and_gradients_equal_those_of_transformers(twins):
    batch = made_up.batch(12, equal_sizes=True)
    corrupted = twins.ours.train().corrupt(batch)
    words, regions, pairs = corrupted.words, corrupted.regions, corrupted.pairs
    assert 0 < pairs.matched.sum() < 12
    total = twins.ours.total(twins.ours.losses(batch, corrupted))
    total.backward()

    labels = torch.where(torch.from_numpy(words.chosen), words.original, IGNORED)
    region_labels = {"feat": (padded(batch.visual["features"])[0], torch.from_numpy(regions.chosen).float())}
    for key, stream in {"obj": "classes", "attr": "attributes"}.items():
        region_labels[key] = tuple(reversed(batch.visual[stream].values.max(1)))
    answers = batch.answers[pairs.texts]
    expected = twins.theirs.train()(
        **their_inputs(words.stream.select(pairs.texts), regions.stream, batch.visual["boxes"]),
        labels=padded(words.stream.with_values(labels).select(pairs.texts), IGNORED)[0],
        matched_label=torch.from_numpy(pairs.matched).long(),
        obj_labels=region_labels,
        ans=torch.from_numpy(np.where(pairs.matched & (answers != NO_ANSWER), answers, IGNORED)),
    )
    expected.loss.backward()

    assert_close(total, expected.loss)
    twins.ties.assert_equal_gradients(twins.ours)


@torch.no_grad()
def test_outputs_equal_those_of_transformers_with_uneven_regions(twins):
    ours, batch = twins.ours.eval(), made_up.batch()
    inputs = their_inputs(batch.text, batch.visual["features"], batch.visual["boxes"])
    expected, states = twins.theirs.eval()(**inputs), twins.theirs.lxmert(**inputs)

    texts, images = ours.encode_text(batch.text), ours.encode_images(batch.visual)
    text, vision = ours.fusion(texts, images, None, None)
    pooled = ours.match_head.pool(text[batch.text.layout.firsts])
    assert_close(text, states.language_output[inputs["attention_mask"]])
    assert_close(vision, states.vision_output[inputs["visual_attention_mask"]])
    logits = ours.word_head(text, ours.text_embedder.words)
    assert_close(logits, expected.prediction_logits[inputs["attention_mask"]])
    assert_close(ours.match_head(pooled), expected.cross_relationship_score)
    assert_close(ours.answer_head(pooled), expected.question_answering_score)
    assert_close(ours.similarity(texts, images).diag(), expected.cross_relationship_score.diff()[:, 0])


def test_base_has_as_many_parameters_as_in_transformers():
    widths = {"features": 2048, "boxes": 4, "classes": 1600, "attributes": 400}
    with torch.device("meta"):
        ours = Lxmert(PRESETS["base"], SimpleNamespace(size=30522), DataShape(widths, 9500 * ["answer"]))
        theirs = LxmertForPreTraining(LxmertConfig())
    assert sum(parameter.numel() for parameter in ours.parameters()) == theirs.num_parameters()


def test_a_mismatched_pair_has_no_answer_to_learn():
    model, batch = made_up.model("lxmert"), made_up.batch()
    corrupted = model.corrupt(batch)
    wrong = Pairs(np.roll(batch.places, 1), batch.places, np.zeros(8, bool))
    right = Pairs(batch.places, batch.places, np.ones(8, bool))
    assert model.losses(batch, replace(corrupted, pairs=wrong))["qa"].count == 0
    assert (
        model.losses(batch, replace(corrupted, pairs=right))["qa"].count == (batch.answers != NO_ANSWER).sum()
    )


def test_heads_exist_only_for_what_the_data_has():
    model = Lxmert(PRESETS["tiny"], TOKENIZER, DataShape({"features": 24, "boxes": 4}))
    assert list(model.region_heads) == ["region_feature"]
    assert model.answer_head is None
