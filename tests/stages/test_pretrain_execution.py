"""How a run is carried out: ranks, passes, loader workers, stops, deaths and logs."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from functools import partial
from itertools import islice

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from tests import made_up
from tests.conftest import VLTK
from tests.stages.test_pretrain import QUICK, assert_same_run, metrics
from vltk.batches.examples import Examples
from vltk.batches.loader import Loader
from vltk.batches.order import Order
from vltk.batches.streams import Stream
from vltk.errors import UsageError, VltkError
from vltk.stages.evaluate import evaluate
from vltk.stages.fetch import fetch
from vltk.stages.hardware import Hardware
from vltk.stages.pretrain import pretrain
from vltk.stages.verify import verify
from vltk.store.artifact import Artifact
from vltk.systems.two_streams.lxmert import Lxmert
from vltk.train import loop, run
from vltk.train.slots import Slot
from vltk.train.stopping import Allowance, Stopped

# Without dropout, which follows the division of the batch.
EXACT = {"arch": "lxmert", "size": "tiny", "batch_size": 15, "steps": 5, "precision": "fp32"}
PLAIN = {"width": 32, "dropout": 0, "feature_dropout": 0, "contrastive_weight": 1, "average_decay": 0.9}


def arguments(features, steps, *more):
    options = ["--arch=lxmert", "--size=tiny", "--batch-size=16", "--set=width=32", f"--steps={steps}"]
    return ["pretrain", features, *options, *more]


def assert_close_runs(first, second):
    for name in ("loss", "gradient_norm"):
        assert metrics(first)[name] == pytest.approx(metrics(second)[name], rel=1e-4)
    for name in ("model.safetensors", "average.safetensors"):
        # Muon and Adam magnify rounding wherever the true gradient is zero.
        torch.testing.assert_close(load_file(first / name), load_file(second / name), atol=2e-3, rtol=0)


def test_a_run_may_change_its_ranks_and_passes_when_it_resumes(shapes, tmp_path):
    train = partial(pretrain, shapes.features, **EXACT, settings=PLAIN)
    for execution in ({"devices": 2, "fsdp": True}, {"devices": 2, "micro_batch_size": 3, "recompute": True}):
        with pytest.raises(Stopped):
            train(stop_after="2steps", **execution)
    model = train(micro_batch_size=4)
    assert verify(model) == []
    assert_close_runs(model, train(output=tmp_path / "plain"))


ALL_BUT_SOME_HEADS = "text_embedder text_stack region_embedder region_stack fusion contrast_head match_head"


@pytest.mark.parametrize("frozen", ["text_embedder", ALL_BUT_SOME_HEADS], ids=["a part", "whole objectives"])
@pytest.mark.parametrize("fsdp", [False, True])
def test_ranks_agree_when_steps_leave_parts_of_the_model_idle(shapes, tmp_path, fsdp, frozen):
    settings = PLAIN | {"one_objective": True, "rates": ",".join(f"{part}:0" for part in frozen.split())}
    train = partial(pretrain, shapes.features, **EXACT | {"steps": 8}, settings=settings)
    assert_close_runs(train(devices=2, fsdp=fsdp), train(output=tmp_path / "plain"))


def test_torchrun_resumes_a_lone_run_and_prints_one_path(shapes, tmp_path):
    with pytest.raises(Stopped):
        pretrain(shapes.features, **EXACT, settings=PLAIN, stop_after="2steps")
    options = [f"--{name.replace('_', '-')}={value}" for name, value in EXACT.items()]
    options += [f"--set={name}={value}" for name, value in PLAIN.items()]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [*torchrun, "-m", "vltk", "pretrain", shapes.features, *options, "--fsdp"],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("continuing after step 2") == 1
    model = pretrain(shapes.features, **EXACT, settings=PLAIN)
    assert result.stdout == f"{model}\n"
    assert_close_runs(model, pretrain(shapes.features, **EXACT, settings=PLAIN, output=tmp_path / "plain"))


@pytest.mark.slow
def test_a_killed_rank_is_an_error_a_signal_is_a_checkpoint_and_the_command_then_finishes(
    shapes, tmp_path, vltk
):
    folder = tmp_path / "model"
    command = arguments(shapes.features, 60, "--devices=2", "-o", folder)

    def disturbed(act):
        (folder / "config.json").unlink(missing_ok=True)
        with subprocess.Popen([*VLTK, *command], stderr=subprocess.PIPE, text=True) as process:
            while not (folder / "config.json").exists() and process.poll() is None:
                time.sleep(0.01)
            time.sleep(0.3)
            children = psutil.Process(process.pid).children()
            act(process, [child for child in children if "spawn_main" in " ".join(child.cmdline())])
            errors = process.communicate(timeout=120)[1]
        assert "Traceback" not in errors
        assert not psutil.wait_procs(children, timeout=20)[1] or all(
            child.status() == psutil.STATUS_ZOMBIE for child in children if child.is_running()
        )
        return process.returncode, errors

    status, errors = disturbed(lambda process, ranks: ranks[1].kill())
    assert (status, "A training process died" in errors) == (1, True)
    disturbed(lambda process, ranks: process.kill())  # the ranks end too, and so leave steps to be taken
    assert disturbed(lambda process, ranks: process.send_signal(signal.SIGTERM))[0] == 130
    assert "continuing after step" in vltk(*command).stderr
    assert metrics(folder)["step"] == list(range(1, 61))


def test_ctrl_c_while_the_ranks_start_is_a_plain_interruption(shapes):
    command = [*VLTK, *arguments(shapes.features, 10**6, "--devices=2")]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        children = psutil.Process(process.pid).children
        while sum("spawn_main" in " ".join(child.cmdline()) for child in children()) < 2:
            time.sleep(0.01)
        time.sleep(0.3)  # they are importing torch
        os.killpg(process.pid, signal.SIGINT)
        errors = process.communicate(timeout=120)[1]
    assert (process.returncode, "Traceback" in errors) == (130, False), errors


def test_ranks_share_each_epoch_of_uneven_shards_with_no_sample_repeated():
    dataset = Artifact.open([fetch("shapes", limit=limit, workers=1) for limit in (7, 12, 13)][-1])
    assert [len(shard.index(["key"])) for shard in dataset.shards] == [7, 5, 1]
    examples, source = Examples.concat([Examples.read(dataset, dataset)]), SampleNumbers()
    loader = Loader(examples, source, made_up.TOKENIZER, 20, [], torch.device("cpu"), with_spare=False)
    order = Order([65], [1], ["pairs"], batch_size=5, seed=0)
    ranks = [list(islice(loader.training(order, 0, rank=rank, ranks=2), 13)) for rank in (0, 1)]
    seen = torch.cat([batch.visual["numbers"].values for batches in ranks for batch in batches])
    assert seen.bincount().tolist() == 13 * [5]  # once for each caption


class SampleNumbers:
    def load(self, numbers, device, lots):
        return {"numbers": Stream.pack(numbers[:, None])}


@pytest.mark.parametrize("arch", ["lxmert", "clip"])
def test_loader_workers_give_the_same_batches(arch, shapes, tmp_path, monkeypatch):
    seen, training = [], Loader.training

    def watched(loader, *given):
        seen.append(list(islice(training(loader, *given), 7)))
        return training(loader, *given)

    monkeypatch.setattr(Loader, "training", watched)
    settings = {"crop_share": 0.5, "flip_share": 0.5, "jitter_share": 0.3} if arch == "clip" else {}
    for workers in (0, 1, 3):
        options = QUICK | {"settings": settings, "output": tmp_path / str(workers)}
        pretrain(shapes.features, arch=arch, steps=1, loader_workers=workers, **options)
    for first, *others in zip(*seen, strict=True):
        for other in others:
            assert np.array_equal(first.tokens, other.tokens)
            assert all(
                torch.equal(one.values, other.visual[name].values) for name, one in first.visual.items()
            )


def test_a_loader_workers_failure_is_a_clear_error_and_the_command_then_finishes(shapes, monkeypatch):
    train = partial(pretrain, shapes.features, arch="lxmert", steps=8, loader_workers=3, **QUICK)
    preadv, update = os.preadv, loop.Trainer.update

    def cut_short(trainer, batch, rate):
        monkeypatch.setattr(os, "preadv", lambda *given: preadv(*given) - 1)
        return update(trainer, batch, rate)

    monkeypatch.setattr(loop.Trainer, "update", cut_short)
    with pytest.raises(VltkError, match=r"\.tar ends early"):
        train()
    monkeypatch.setattr(os, "preadv", preadv)
    monkeypatch.setattr(loop.Trainer, "update", update)
    assert metrics(train())["step"] == list(range(1, 9))


def test_stopping_early_leaves_the_schedule_as_it_was(shapes, tmp_path, vltk):
    result = vltk(*arguments(shapes.features, 6, "--stop-after=0s"), status=130)
    assert (result.stdout, "Stopped after step 1" in result.stderr) == ("", True)
    train = partial(pretrain, shapes.features, arch="lxmert", steps=6, **QUICK | {"settings": {"width": 32}})
    with pytest.raises(Stopped, match="after step 4"):
        train(stop_after="3 steps")
    assert_same_run(train(stop_after="2steps"), train(output=tmp_path / "whole"))


@pytest.mark.parametrize(("typed", "seconds"), [("90m", 5400), ("1.5H", 5400), ("1-00:01:05", 86465)])
def test_times_are_read_as_people_type_them(typed, seconds):
    assert Allowance.parse(typed).seconds == seconds


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop_after": "90"}, "needs a unit"),
        ({"micro_batch_size": 0}, "at least 1"),
        ({"compile": True, "device": "cpu"}, "is for CUDA"),
        ({"log": ["tensorbored"]}, "did you mean 'tensorboard'"),
    ],
)
def test_wrong_options_are_refused(shapes, options, message):
    with pytest.raises(UsageError, match=message):
        pretrain(shapes.features, arch="lxmert", **QUICK, **options)


def test_a_loss_that_is_not_finite_leaves_the_checkpoint_alone(shapes, tmp_path, monkeypatch):
    train = partial(pretrain, shapes.features, arch="lxmert", steps=6, **QUICK)
    update, checkpoint = loop.Trainer.update, tmp_path / "model" / "checkpoint.safetensors"
    before = []

    def poisoned(trainer, batch, rate):
        if batch.draws.step == 3:
            before.append(checkpoint.read_bytes())
            batch.visual["boxes"].values[0] = torch.nan
        return update(trainer, batch, rate)

    with monkeypatch.context() as patch:
        patch.setattr(run.Run, "is_checkpoint_due", True)
        patch.setattr(loop.Trainer, "update", poisoned)
        with pytest.raises(VltkError, match="not finite at step 4"):
            train(output=checkpoint.parent)
    assert [checkpoint.read_bytes()] == before
    assert_same_run(train(output=checkpoint.parent), train())


def test_a_batch_that_memory_cannot_hold_takes_several_passes(shapes, monkeypatch, capsys):
    sizes, forward = [], Lxmert.forward

    def watched(model, batch):
        sizes.append(len(batch.places) * torch.is_grad_enabled())  # validation keeps no activations
        return forward(model, batch)

    monkeypatch.setattr(Lxmert, "forward", watched)
    train = partial(
        pretrain, shapes.features, arch="lxmert", size="tiny", steps=1, batch_size=500, device="cpu"
    )
    monkeypatch.setattr(Hardware, "memory_bytes", lambda self: 150e6)
    train()
    passes = int(re.search(r"a step takes (\d+) passes", capsys.readouterr().err)[1])
    assert max(sizes) == -(-500 // passes) < 500
    monkeypatch.setattr(Hardware, "memory_bytes", lambda self: 10e6)
    with pytest.raises(VltkError, match="smaller --size"):
        train(seed=1)


def test_running_out_of_memory_says_what_to_change(shapes, monkeypatch):
    monkeypatch.setattr(loop.Gradients, "fill", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(VltkError, match="--micro-batch-size 8 or --recompute"):
        pretrain(shapes.features, arch="lxmert", steps=1, **QUICK)
    monkeypatch.setattr(Slot, "of", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(VltkError, match="--fsdp"):
        pretrain(shapes.features, arch="lxmert", steps=1, **QUICK)


def test_a_checkpoint_whose_metrics_lack_steps_is_refused(shapes, tmp_path):
    train = partial(pretrain, shapes.features, arch="lxmert", steps=6, output=tmp_path / "model", **QUICK)
    with pytest.raises(Stopped):
        train(stop_after="3steps")
    path = tmp_path / "model" / "metrics.parquet"
    pq.write_table(pq.read_table(path).slice(0, 2), path)
    with pytest.raises(VltkError, match="lacks some of the checkpoint's 3 steps"):
        train()


def test_tensorboard_has_every_step_once_and_the_speed(shapes):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train = partial(pretrain, shapes.features, arch="lxmert", steps=6, log=["tensorboard"], **QUICK)
    with pytest.raises(Stopped):
        train(stop_after="2steps")
    events = EventAccumulator(str((model := train()) / "logs")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(metrics(model)["loss"])
    assert events.Scalars("val_loss")[-1].step == 6
    seconds = pq.read_table(model / "metrics.parquet")["seconds"].to_pylist()
    assert 0 < events.Scalars("pairs_per_second")[-1].value < 16 / np.diff(seconds).min()
    assert all(0 < events.Scalars(name)[-1].value < 1 for name in ("data_wait_share", "peak_share"))


def test_weights_and_biases_gets_the_figures(shapes, vltk, monkeypatch, tmp_path):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": tmp_path}.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    model = vltk(*arguments(shapes.features, 3, "--log=wandb")).stdout.strip()
    (record,) = (tmp_path / model / "logs").glob("wandb/offline-*/*.wandb")
    for text in ("pairs_per_second", json.dumps(metrics(tmp_path / model)["loss"][-1])):
        assert text.encode() in record.read_bytes()


def test_the_average_is_that_of_the_weights_after_each_step(shapes, monkeypatch):
    history, update = [], loop.Trainer.update

    def watched(trainer, batch, rate):
        values = update(trainer, batch, rate)
        history.append(trainer.optimiser.weights()["word_head.bias"].clone())
        return values

    monkeypatch.setattr(loop.Trainer, "update", watched)
    model = pretrain(shapes.features, **EXACT, settings=PLAIN)
    shares = 0.9 ** torch.arange(4, -1, -1)
    expected = shares @ torch.stack(history) / shares.sum()
    torch.testing.assert_close(load_file(model / "average.safetensors")["word_head.bias"], expected)
    last, average = (
        json.loads((evaluate(model, average=a) / "scores.json").read_text()) for a in (False, True)
    )
    assert average["protocol"]["weights"] == "average"
    assert average["scores"]["perplexity"] != last["scores"]["perplexity"]
