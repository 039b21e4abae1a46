"""Captioning and translation."""

import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import vltk
from tests import made_up
from vltk import evaluate, finetune
from vltk.batches.draws import Draws
from vltk.batches.examples import Examples
from vltk.batches.streams import Layout, Stream
from vltk.batches.task_loader import TaskBatch
from vltk.errors import UsageError, VltkError
from vltk.nn.decoding.search import Strategy, search
from vltk.nn.decoding.writers import following
from vltk.nn.layers import initialise
from vltk.systems import SYSTEMS
from vltk.tasks.captioning import Captioning
from vltk.tasks.translation import Translation
from vltk.tasks.tuned import scoring_settings

CAPTIONS = ["a red dog runs", "the cat sits on grass", "dogs under water", "a blue cat"]
GERMAN = ["Ein roter Hund läuft.", "Die Katze sitzt, „müde“.", "Hunde unter Wasser!", "Öko-Katze (blau)"]
ROWS = [
    {"caption": text, "text": text, "translation": german}
    for text, german in zip(CAPTIONS, GERMAN, strict=True)
]


def build(kind, arch, rows=ROWS, **settings):
    """The task, a batch of its rows, and all the weights."""
    examples = Examples(pa.Table.from_pylist(rows).append_column("image", pa.array(range(len(rows)))))
    system, settings = made_up.model(arch), replace(kind.defaults, head_layers=1, max_tokens=20, **settings)
    task = kind(system, settings, kind.labels_of(Examples.concat([examples, examples]), settings))
    initialise(task, 0.15)
    task.meet(examples)
    numbers, visual = np.arange(len(rows)), made_up.images(len(rows), np.random.default_rng(0))
    batch = TaskBatch(Draws(0, 0), rows, numbers, numbers, visual, Layout(np.ones(len(rows))))
    return task, batch, [*system.parameters(), *task.parameters()]


def train(task, batch, weights, steps, rate=1e-2):
    optimiser = torch.optim.Adam(weights, rate, fused=True)
    for step in range(steps):
        (loss,) = task(replace(batch, draws=Draws(0, step))).values()
        loss.mean.backward()
        optimiser.step()
        optimiser.zero_grad()


def written(task, batch):
    return [row["prediction"] for row in task.predict(batch)]


@pytest.mark.parametrize("arch", SYSTEMS)
@torch.no_grad()
def test_every_system_captions_by_the_probabilities_that_it_is_trained_on(arch):
    task, batch, _ = build(Captioning, arch)
    task.system.eval()
    writer, context = task.eval().writer, task.context(batch)
    found = search(writer.generator(context), 5, writer.tokenizer.end_id, Strategy(beams=2, length_penalty=2))
    text = Stream.pack([np.append(writer.tokenizer.start_id, one.tokens) for one in found])
    losses = F.cross_entropy(
        writer.writable_logits(writer.states(context, text)), following(text), reduction="none"
    )
    totals = [-float(own.sum()) for own in losses.split([len(one.tokens) for one in found])]
    assert totals == pytest.approx([one.log_probability for one in found], abs=2e-3)
    assert np.ptp(totals) > 1e-3  # so the image is seen


@pytest.mark.parametrize("arch", [arch for arch, entry in SYSTEMS.items() if entry.load().SYSTEM.fuses])
def test_every_system_that_fuses_translates_from_both_sentence_and_image(arch):
    task, batch, _ = build(Translation, arch)
    task.system.eval()
    other_texts = [row | {"text": "the water"} for row in ROWS]
    other_images = made_up.images(4, np.random.default_rng(1))
    batches = batch, replace(batch, all_rows=other_texts), replace(batch, visual=other_images)
    assert len({task.eval()(one)["words"].total.item() for one in batches}) == 3


@pytest.mark.parametrize("arch", ["unified-vlp", "vilt", "clip"])
def test_captions_are_learned_from_the_images(arch):
    task, batch, weights = build(Captioning, arch)
    train(task, batch, weights, 100, rate=4e-3)
    assert written(task, batch) == CAPTIONS


def test_a_translation_keeps_case_spacing_and_letters_that_the_system_never_saw():
    task, batch, weights = build(Translation, "lxmert")
    train(task, batch, weights, 80, rate=4e-3)
    assert written(task, batch) == GERMAN


@pytest.mark.parametrize("arch", ["unified-vlp", "lxmert"])
def test_self_critical_training_moves_to_the_captions_that_are_rewarded(arch):
    """First each image is taught two captions equally, of which only one is a reference."""
    task, batch, weights = build(Captioning, arch, self_critical=True, samples=8)
    tuned, task.settings = task.settings, replace(task.settings, self_critical=False, label_smoothing=0)
    both = replace(
        batch,
        all_rows=[*ROWS, *ROWS[1:], ROWS[0]],
        places=np.arange(8),
        visual={name: stream.select(np.tile(batch.places, 2)) for name, stream in batch.visual.items()},
    )
    train(task, both, weights, 60, rate=4e-3)
    before = task.eval()(batch)["words"].total.item()
    task.train().settings = tuned
    whole, parts = task(batch), [task(part) for part in batch.split(2)]
    assert sum(part["self_critical"].total.item() for part in parts) == pytest.approx(
        whole["self_critical"].total.item(), abs=1e-2
    )
    train(task, batch, weights, 20, rate=1e-3)
    assert task.eval()(batch)["words"].total.item() < 0.7 * before


def test_translations_into_several_languages_need_one_to_be_chosen():
    rows = pa.table({"language": ["de", "fr", "de"], "translation": ["Hund", "chien", "Katze"]})
    with pytest.raises(UsageError, match="de, fr: choose one, as in --set language=de"):
        Translation.choose(rows, Translation.defaults, training=True)
    french = replace(Translation.defaults, language="fr")
    assert Translation.choose(rows, french, training=False)["translation"].to_pylist() == ["chien"]


def test_no_translation_is_dropped_for_its_language_and_a_model_keeps_its_own():
    german = replace(Translation.defaults, language="de")
    assert len(Translation.choose(pa.table({"language": ["de", None]}), german, training=False)) == 2
    for languages in (["de", "DE"], ["de", "fr", None]):
        with pytest.raises(VltkError, match="spelt in one way"):
            Translation.choose(pa.table({"language": languages}), german, training=False)
    assert scoring_settings(Translation.defaults, {"language": "de"}) == german
    assert scoring_settings(german, {"language": "de"}) == german
    with pytest.raises(UsageError, match="language is settled"):
        scoring_settings(german, {"language": "fr"})


@pytest.mark.parametrize(("ids", "are_in_order"), [(["z", "a", "m"], False), (["9", "10", "11"], True)])
def test_lines_of_translations_follow_the_rows_or_else_need_ids(tmp_path, ids, are_in_order):
    texts = [f"das ist hier bild nummer {word}" for word in ("eins", "zwei", "drei")]
    for at in range(3):
        Image.new("RGB", (32, 32), (90 * at, 0, 0)).save(tmp_path / f"{at}.png")
    rows = [f"{ids[at]},{at}.png,a picture,{texts[at]}" for at in range(3)]
    (file := tmp_path / "rows.csv").write_text("\n".join(["id,image,text,translation", *rows]))
    (lines := tmp_path / "lines.txt").write_text("\n".join(texts))
    dataset = vltk.fetch(file, task="translation", split="val", workers=1)

    def bleu(predictions, references):
        return vltk.score(task="translation", predictions=predictions, references=references)["scores"][
            "bleu4"
        ]

    assert bleu(lines, file) == 100
    if are_in_order:
        assert bleu(lines, dataset) == 100
        return
    with pytest.raises(VltkError, match="has no ids"):
        bleu(lines, dataset)
    options = {"arch": "vilt", "size": "tiny", "settings": {"width": 32, "image_size": 32}, "workers": 1}
    model = finetune(task="translation", data=dataset, train_split="val", steps=1, **options)
    scores = evaluate(model, data=dataset, workers=1)
    [exported] = vltk.export(scores).iterdir()
    predicted = pq.read_table(scores / "predictions.parquet").to_pylist()
    assert {row["id"]: row["translation"] for row in json.loads(exported.read_text())} == {
        row["id"]: " ".join(row["prediction"].split()) for row in predicted
    }


def test_a_captioner_goes_on_self_critically_and_is_scored_once_for_each_image(shapes):
    options = {"task": "captioning", "data": shapes.features, "batch_size": 16, "precision": "fp32"}
    small = {"width": 32, "head_layers": 1, "max_tokens": 12, "beams": 2}
    first = finetune(arch="lxmert", size="tiny", steps=40, settings=small, **options)
    second = finetune(first, steps=2, settings={"self_critical": True}, **options)
    ended = pq.read_table(first / "metrics.parquet")["val_captioning"][-1].as_py()
    began = json.loads((second / "vltk.json").read_text())["details"]["step_zero"]["captioning"]
    assert began == pytest.approx(ended) and ended > 0

    scores = evaluate(second, task="captioning", settings={"beams": 1})
    protocol = json.loads((scores / "scores.json").read_text())["protocol"]
    assert protocol["references"] == 5 * len(pq.read_table(scores / "predictions.parquet"))
