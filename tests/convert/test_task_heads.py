import numpy as np
import pytest
import torch
import transformers as hf

from tests import made_up
from tests.convert import published
from tests.convert.published import PHOTOS, PLAIN_TEXTS, our_images
from vltk import load_model
from vltk.batches.draws import Draws
from vltk.batches.streams import Layout
from vltk.batches.task_loader import TaskBatch
from vltk.errors import UsageError

LABELS = {"id2label": {0: "yes", 1: "no", 2: "2"}}


@torch.no_grad()
def assert_same_head(folder, task, texts, visual, expected, labels):
    head = load_model(folder).task(task)
    rows, places = [{head.inputs[0]: text} for text in texts], np.arange(len(texts))
    batch = TaskBatch(
        Draws(0, 0), rows, places, places, visual(head.system), Layout([head.images] * len(texts))
    )
    torch.testing.assert_close(head.logits(batch), expected, atol=1e-4, rtol=1e-4)
    assert [row["prediction"] for row in head.predict(batch)] == [labels[at] for at in expected.argmax(1)]


def test_vilt_for_vqa(tmp_path):
    theirs = published.vilt(tmp_path, "ForQuestionAnswering", **LABELS)
    inputs = hf.AutoProcessor.from_pretrained(tmp_path)(
        PHOTOS, PLAIN_TEXTS, padding=True, return_tensors="pt"
    )
    assert_same_head(tmp_path, "vqa", PLAIN_TEXTS, our_images, theirs(**inputs).logits, ["yes", "no", "2"])


def test_vilt_for_nlvr2(tmp_path):
    sizes = {"num_images": 2, "modality_type_vocab_size": 3}
    theirs = published.vilt(tmp_path, "ForImagesAndTextClassification", **sizes)
    inputs = hf.AutoProcessor.from_pretrained(tmp_path)(PHOTOS, PLAIN_TEXTS[:1], return_tensors="pt")
    pair = {name: inputs[name][None] for name in ("pixel_values", "pixel_mask")}
    expected = theirs(input_ids=inputs["input_ids"], **pair).logits
    assert_same_head(tmp_path, "nlvr2", PLAIN_TEXTS[:1], our_images, expected, ["False", "True"])


def test_lxmert_for_gqa(tmp_path):
    folder, visual = tmp_path / "lxmert-gqa", made_up.batch(2).visual
    theirs = published.lxmert(folder, "ForQuestionAnswering", **LABELS)
    (features, mask), boxes = made_up.padded(visual["features"]), made_up.padded(visual["boxes"])[0]
    inputs = hf.AutoTokenizer.from_pretrained(folder)(PLAIN_TEXTS, padding=True, return_tensors="pt")
    found = theirs(**inputs, visual_feats=features, visual_pos=boxes, visual_attention_mask=mask)
    assert_same_head(
        folder, "gqa", PLAIN_TEXTS, lambda _: visual, found.question_answering_score, ["yes", "no", "2"]
    )


def test_a_head_whose_answers_have_no_names_is_refused(tmp_path):
    published.vilt(tmp_path, "ForQuestionAnswering", num_labels=3)
    with pytest.raises(UsageError, match="id2label"):
        load_model(tmp_path)
