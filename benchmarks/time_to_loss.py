"""The held-out loss of a small LXMERT: a plain transformers loop, and `vltk pretrain` in a third of its time.

    python benchmarks/time_to_loss.py FEATURES [--size tiny] [--seconds 45] [--shares 0.333 0.5]

FEATURES are region features of a captioned dataset, as pipelines/02-flickr8k-retrieval.sh makes them.
Both sides have one shape, the published objectives and weights, no dropout, bf16, batches of 64, the
same tokenizer, standardised features, initial scale and schedule. The peer uses fused AdamW, and vltk
Muon, with three iterations. Each tries six settings with seed 0, and runs its best with three other seeds.
Both are scored on the same corrupted held-out batches. Only vltk's clock includes loading and corrupting.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import torch
from loader import alone
from step_peers import lxmert_inputs
from transformers import LxmertConfig, LxmertForPreTraining

import vltk
from vltk.batches.examples import Examples
from vltk.batches.loader import Loader
from vltk.batches.mixture import read_mixture
from vltk.batches.order import Order
from vltk.batches.visuals import StoredFeatures
from vltk.nn.layers import initial_scale
from vltk.train.schedule import learning_rate

SETTINGS = {
    "dropout": 0,
    "feature_dropout": 0,
    "swap_half": True,
    "predict_mismatched": True,
    "batch_size": 64,
}
SETTINGS |= {f"{name}_weight": 1 for name in ("matching", "region_class", "region_feature")}
TRIALS = {  # learning rates and momenta
    "transformers": list(product((1e-3, 2e-3, 3e-3), (0.9, 0.7))),
    "vltk": list(product((4e-3, 8e-3, 12e-3), (0.8, 0.6))),
}
HELD_OUT_EXAMPLES = 1024


def pretrained(features, size, **options):
    settings = SETTINGS | options.pop("settings", {})
    folder = vltk.pretrain(features, arch="lxmert", size=size, precision="bf16", settings=settings, **options)
    return vltk.load_model(folder).train()  # so that it corrupts as in training


def loaders(features, model):
    artifact = vltk.Artifact.open(features)
    (part,), source = read_mixture([artifact], "train", None), StoredFeatures([artifact])
    for examples in (part.training, part.validation.spread(HELD_OUT_EXAMPLES)):
        examples = Examples.concat([examples])
        yield Loader(examples, source, model.tokenizer, model.preset.max_tokens, [], torch.device("cpu"))


def run_vltk(features, size, seconds, rate, momentum, seed):
    model = pretrained(
        features,
        size,
        minutes=seconds / 60,
        seed=seed,
        settings={"learning_rate": rate, "muon_momentum": momentum, "muon_iterations": 3},
        device="cpu",
    )
    _, held_out = loaders(features, model)
    with torch.no_grad():
        return statistics.mean(model.total(model(batch)).item() for batch in held_out.held_out(64))


def run_transformers(features, size, seconds, rate, momentum, seed):
    corrupter = pretrained(features, size, steps=1, device="cpu")
    preset, widths = replace(corrupter.preset, learning_rate=rate), corrupter.data.widths
    training, held_out = loaders(features, corrupter)
    config = LxmertConfig(
        vocab_size=corrupter.tokenizer.size,
        hidden_size=preset.width,
        intermediate_size=4 * preset.width,
        num_attention_heads=preset.heads,
        l_layers=preset.text_layers,
        r_layers=preset.region_layers,
        x_layers=preset.cross_layers,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        initializer_range=initial_scale(preset.width),
        visual_feat_dim=widths["features"],
        num_object_labels=widths["classes"],
        visual_attr_loss=False,
        task_qa=False,
        visual_loss_normalizer=1 / 0.15,
    )
    torch.manual_seed(seed)
    model = LxmertForPreTraining(config)
    optimiser = torch.optim.AdamW(model.parameters(), rate, (momentum, preset.beta2), fused=True)
    spent = 0
    for batch in training.training(Order([len(training.examples)], [1], ["pairs"], 64, seed), 0):
        inputs, started = lxmert_inputs(corrupter, batch), time.perf_counter()
        optimiser.param_groups[0]["lr"] = learning_rate(preset, spent / seconds)
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**inputs).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), preset.clip_norm, foreach=True)
        optimiser.step()
        optimiser.zero_grad()
        if (spent := spent + time.perf_counter() - started) >= seconds:
            print(f"transformers took {batch.draws.step + 1} steps", file=sys.stderr)
            break
    with torch.no_grad():
        return statistics.mean(
            model(**lxmert_inputs(corrupter, b)).loss.item() for b in held_out.held_out(64)
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("features", type=Path)
    parser.add_argument("--size", choices=["tiny", "small"], default="tiny")
    parser.add_argument("--seconds", type=float, default=45)
    parser.add_argument("--shares", type=float, nargs="+", default=[1 / 3, 1 / 2])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["VLTK_HOME"] = scratch
        for name, run, shares in [
            ("transformers", run_transformers, [1]),
            ("vltk", run_vltk, arguments.shares),
        ]:
            loss_of = partial(alone, run, arguments.features, arguments.size)
            tried = {trial: loss_of(shares[0] * arguments.seconds, *trial, 0) for trial in TRIALS[name]}
            print(f"{name} tried", ", ".join(f"{trial}: {loss:.3f}" for trial, loss in tried.items()))
            for seconds in (share * arguments.seconds for share in shares):
                losses = [loss_of(seconds, *min(tried, key=tried.get), seed) for seed in (1, 2, 3)]
                print(f"{name} after {seconds:.0f} s:", *(f"{loss:.3f}" for loss in losses), flush=True)


if __name__ == "__main__":
    main()
