"""Momentum copies and queues, on CLIP, which has them only by a setting."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from tests import made_up
from vltk.stages.pretrain import pretrain
from vltk.train.launch import launch
from vltk.train.loop import Trainer
from vltk.train.optimiser import Optimiser
from vltk.train.ranks import ALONE
from vltk.train.stopping import Stopped

SIZE = 7


def trainer(team=ALONE, micro_batch=SIZE, sharded=False, dtype=torch.float32, **settings):
    settings = {"queue": 17, "momentum": 0.8, "text_width": 32, "muon": False, "layers": 1} | settings
    model = made_up.model("clip", **settings)
    return Trainer(model, Optimiser(model, dtype, team, sharded), team, micro_batch)


def batch(step, size=SIZE):
    return made_up.batch(size, seed=step, step=step, image_ids=range(100 * step, 100 * step + size))


def after_four_steps(team=ALONE, **options):
    training = trainer(team, **options)
    for step in range(4):
        values = training.update(batch(step).split(team.size)[team.rank], 1e-3)
    state = training.optimiser.weights() | values
    # The gradient of a key's bias is only rounding, which Adam magnifies.
    return {name: one.numpy() for name, one in state.items() if not name.endswith("qkv.bias")}


def on_two_ranks(team, store):
    torch.set_num_threads(1)
    with team.assembled(torch.device("cpu"), store):
        return [after_four_steps(team, micro_batch=3, sharded=sharded) for sharded in (False, True)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_copy_is_the_moving_average_of_the_weights_in_full_precision(dtype):
    training = trainer(dtype=dtype, momentum=0.99)
    name = "patch_stack.layers.0.widen.weight"
    expected = training.optimiser.weights()[name].clone()
    for step in range(3):
        training.update(batch(step), 1e-2)
        expected = 0.99 * expected + 0.01 * training.optimiser.weights()[name]
    copy = training.optimiser.weights()[f"momentum.copy.{name}"]
    torch.testing.assert_close(copy, expected, atol=1e-7, rtol=1e-6)
    assert torch.equal(training.model.momentum.copy.get_parameter(name), copy.to(dtype))


def test_a_queue_is_first_in_first_out_and_its_keys_are_the_negatives():
    training, images, texts = trainer(), [], []
    model, copy = training.model, training.model.momentum.copy
    for step in range(3):
        now = batch(step)
        with torch.no_grad():
            images.insert(0, copy.image_vectors(copy.encode_images(now.visual)))
            texts.insert(0, F.normalize(copy.text_vectors(copy.encode_text(now.text))))
            by_text = model.text_vectors(model.encode_text(now.text)) @ torch.cat(images)[:17].T
            by_image = model.image_vectors(model.encode_images(now.visual)) @ torch.cat(texts)[:17].T
            sides = by_text, model.contrast_head.scale * by_image
        expected = sum(F.cross_entropy(side, torch.arange(SIZE)) for side in sides) / 2
        torch.testing.assert_close(training.update(now, 1e-2)["loss"], expected)
    torch.testing.assert_close(model.image_queue.keys, torch.cat(images)[:17])


def test_older_keys_of_the_same_image_or_text_are_no_negatives():
    training = trainer()
    training.update(made_up.batch(captions=["a dog", "a dog"], image_ids=[1, 2]), 0)
    training.update(made_up.batch(captions=["a cat", "a red cat"], image_ids=[3, 3]), 0)
    assert training.update(made_up.batch(captions=["a dog", "a dog"], image_ids=[3, 3]), 0)["loss"] == 0


def test_passes_and_ranks_leave_the_same_weights_and_queues():
    expected = after_four_steps()
    for found in [after_four_steps(micro_batch=2), *launch(on_two_ranks, 2)]:
        torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


def test_a_run_with_a_queue_resumes_exactly(shapes, tmp_path):
    settings = {"queue": 20, "width": 32, "text_width": 32, "image_size": 32}
    options = {
        "arch": "clip",
        "size": "tiny",
        "steps": 5,
        "batch_size": 8,
        "workers": 1,
        "settings": settings,
    }
    with pytest.raises(Stopped):
        pretrain(shapes.dataset, **options, stop_after="3 steps")
    resumed, whole = (
        load_file(pretrain(shapes.dataset, **options, output=output) / "model.safetensors")
        for output in (None, tmp_path / "whole")
    )
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
    assert whole["text_queue.filled"].all()
