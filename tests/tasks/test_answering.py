"""Answering questions by writing."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests import made_up
from tests.made_up import TOKENIZER
from vltk import evaluate, finetune, load_model
from vltk.batches.draws import Draws
from vltk.batches.streams import Layout, Stream
from vltk.batches.task_loader import TaskBatch
from vltk.errors import UsageError
from vltk.nn.decoding.search import Strategy, search
from vltk.nn.decoding.writers import Continuer, following
from vltk.systems import SYSTEMS
from vltk.systems.system import System
from vltk.tasks.tuned import scoring_settings
from vltk.tasks.vqa import Vqa

GENERATE = replace(Vqa.defaults, generate=True)
WRITERS = [arch for arch, entry in SYSTEMS.items() if entry.load().SYSTEM.writer is not System.writer]


@pytest.mark.parametrize("arch", WRITERS)
@torch.no_grad()
def test_cached_answers_have_the_probabilities_that_are_trained(arch):
    model = made_up.model(arch).eval()
    if not isinstance(model.writer(), Continuer):
        with pytest.raises(UsageError, match="cannot write after a question"):
            Vqa(model, GENERATE)
        return
    images = model.encode_images(made_up.batch(3).visual)
    writer = model.writer().after(Vqa(model, GENERATE).tokens(["a dog", "the cat sits on grass", "water"]))
    found = search(writer.generator(images), 4, TOKENIZER.end_id, Strategy(beams=2, length_penalty=2))
    text = Stream.pack([np.append(TOKENIZER.start_id, one.tokens) for one in found])
    each = F.cross_entropy(
        writer.writable_logits(writer.states(images, text)), following(text), reduction="none"
    )
    totals = [-float(own.sum()) for own in each.split([len(one.tokens) for one in found])]
    assert totals == pytest.approx([one.log_probability for one in found], abs=2e-3)


@pytest.mark.parametrize("arch", ["xgpt", "unified-vlp"])
def test_answers_are_learned_from_both_the_question_and_the_image(arch):
    answers, numbers = ["red", "blue dogs", "cat", "on grass"], np.arange(4)
    questions = 2 * ["the dog runs", "the cat sits on"]
    rows = [{"question": one, "answers": [answer]} for one, answer in zip(questions, answers, strict=True)]
    visual = {name: one.select(numbers // 2) for name, one in made_up.batch(2).visual.items()}
    batch = TaskBatch(Draws(0, 0), rows, numbers, numbers, visual, Layout(np.ones(4)))
    task = Vqa(made_up.model(arch, layers=2), GENERATE)
    optimiser = torch.optim.Adam(task.system.parameters(), 5e-3, fused=True)
    for _ in range(100):
        task(batch)["answer"].mean.backward()
        optimiser.step()
        optimiser.zero_grad()
    found = task.predict(batch)
    assert [row["prediction"] for row in found] == answers
    assert all(0.5 < row["confidence"] <= 1 for row in found)


def test_what_cannot_be_answered_by_writing_is_refused():
    with pytest.raises(UsageError, match="cannot write after a question"):
        Vqa(made_up.model("lxmert"), GENERATE)
    with pytest.raises(UsageError, match="no room for a question"):
        Vqa(made_up.model("m6"), replace(GENERATE, answer_tokens=38))
    with pytest.raises(UsageError, match="no room for a question"):
        scoring_settings(GENERATE, {"max_tokens": 8})


def test_a_model_that_writes_its_answers_has_no_head_and_is_scored(shapes):
    settings = {"generate": True, "width": 32, "answer_tokens": 3}
    model = finetune(arch="m6", size="tiny", task="vqa", data=shapes.features, steps=2, settings=settings)
    assert not list(load_model(model).tasks.parameters())
    assert (evaluate(model) / "predictions.parquet").exists()
