"""Cached decoding: vltk beside transformers' `generate`, on one GPT-2 of 124M random weights.

    python benchmarks/decoding.py [--precision bf16] [--tokens 32] [--repeats 2] [--only WORK ...]

Both sides have the same weights, precision, prompts and allocator settings, and write every token: there is
no end token. The peer runs as it comes, and tuned: its Conv1D layers become the faster `nn.Linear`, its GELU
is the fused one, and it takes the faster of its two caches. Neither that nor vltk's packing of its
weights, which is done once for a whole run, is timed; vltk is also shown packing them anew for each call.
"""

import argparse
import time
from contextvars import copy_context
from copy import deepcopy
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from vltk.allocator import reuse_freed_memory
from vltk.batches.streams import CAUSAL, Stream, on_device_of
from vltk.devices import PRECISIONS, choose_device, choose_precision
from vltk.nn.decoding.generators import StackGenerator
from vltk.nn.decoding.search import Strategy, search
from vltk.nn.encoders import Stack
from vltk.nn.layers import Shape, Vocabulary
from vltk.nn.packing import fixed_weights, linear

PROMPT_TOKENS = 16
# By name: the number of prompts, and how each side searches.
WORK = {
    "greedy-1": (1, Strategy(), {}),
    "greedy-16": (16, Strategy(), {}),
    "beams-4x4": (4, Strategy(beams=4), {"num_beams": 4}),
    "sample-16": (16, Strategy(temperature=1, top_k=50), {"do_sample": True, "top_k": 50}),
}
LAYER_NAMES = {
    "ln_1": "around_attention.norm",
    "attn.c_attn": "attention.qkv",
    "attn.c_proj": "attention.out",
    "ln_2": "around_network.norm",
    "mlp.c_fc": "widen",
    "mlp.c_proj": "narrow",
}


class Gpt2(nn.Module):
    """The peer's network and weights, in vltk's parts."""

    def __init__(self, peer):
        super().__init__()
        config, theirs = peer.config, peer.transformer
        shape = Shape(config.n_embd, config.n_head, 0, "pre", config.layer_norm_epsilon, "gelu_new")
        self.words, self.positions = Vocabulary(config.vocab_size, config.n_embd), theirs.wpe
        self.words.weight, self.stack = theirs.wte.weight, Stack(shape, config.n_layer)
        weights = {f"final_norm.{name}": one for name, one in theirs.ln_f.state_dict().items()}
        for name, weight in theirs.h.state_dict().items():
            layer, *module, kind = name.split(".")
            weights[f"layers.{layer}.{LAYER_NAMES['.'.join(module)]}.{kind}"] = weight.t().contiguous()
        self.stack.load_state_dict(weights, assign=True)
        self.eval()

    def generator(self, prompts):
        text = Stream.pack(prompts).to(self.words.weight.device)

        def embed(tokens, positions):
            vectors = self.words(tokens) + self.positions(on_device_of(tokens, positions))
            return vectors.to(self.words.weight.dtype)

        return StackGenerator(
            self.stack,
            text.with_values(embed(text.values, text.layout.positions)).with_spans(
                np.full(len(text.values), CAUSAL)
            ),
            lambda tokens, places, rows: embed(tokens, text.layout.lengths[rows] + places),
            lambda states: linear(states, self.words.weight, None),
        )


def peer_generate(peer, prompts, tokens, **options):
    padded = pad_sequence(list(map(torch.from_numpy, prompts)), True, -1, "left").to(peer.device)
    with torch.inference_mode():
        written = peer.generate(
            padded.clamp(min=0), attention_mask=padded >= 0, max_new_tokens=tokens, pad_token_id=0, **options
        )
    return written[:, padded.shape[1] :].cpu()


def own_generate(model, prompts, tokens, strategy):
    with fixed_weights():
        return search(model.generator(prompts), tokens, None, strategy)


def tuned(peer):
    peer = deepcopy(peer)
    for block in peer.transformer.h:
        block.mlp.act = nn.GELU("tanh")
        for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"):
            old = block.get_submodule(name)
            new = nn.Linear(*old.weight.shape, device="meta")
            new.weight, new.bias = nn.Parameter(old.weight.T.contiguous()), old.bias
            block.set_submodule(name, new)
    return peer


def main():
    from transformers import GPT2Config, GPT2LMHeadModel

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--precision", choices=PRECISIONS)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument(
        "--repeats", type=int, default=2, help="the fastest counts, so the first is a warm-up"
    )
    parser.add_argument("--only", nargs="+", choices=WORK, metavar="WORK")
    arguments = parser.parse_args()

    reuse_freed_memory()
    device, tokens = choose_device(), arguments.tokens
    precision = choose_precision(arguments.precision, device)
    peer = GPT2LMHeadModel(GPT2Config(eos_token_id=None)).to(device, PRECISIONS[precision]).eval()
    model, faster = Gpt2(peer), tuned(peer)
    with fixed_weights():
        packed = copy_context()  # calls made in it share one set of packed weights
    machine = torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} threads"
    print(
        f"tokens a second: {tokens} after {PROMPT_TOKENS}, {precision}, {machine}, torch {torch.__version__}"
    )
    for work in arguments.only or WORK:
        count, strategy, options = WORK[work]
        prompts = list(np.random.default_rng(0).integers(peer.config.vocab_size, size=(count, PROMPT_TOKENS)))
        generate = partial(peer_generate, prompts=prompts, tokens=tokens, **options)
        runs = {
            "vltk": partial(packed.run, own_generate, model, prompts, tokens, strategy),
            "packing anew": partial(own_generate, model, prompts, tokens, strategy),
            "transformers": partial(generate, peer),
            "tuned": partial(generate, faster),
            "tuned, static cache": partial(generate, faster, cache_implementation="static"),
        }
        rates = dict.fromkeys(runs, 0.0)
        for name, run in list(runs.items()) * arguments.repeats:
            started = time.perf_counter()
            run()
            rates[name] = max(rates[name], count * tokens / (time.perf_counter() - started))
        figures = "  ".join(f"{name} {rate:,.0f}" for name, rate in rates.items())
        ours, anew, *theirs = rates.values()
        print(
            f"{work:10} {figures}  ({ours / max(theirs):.2f}x, {anew / max(theirs):.2f}x the best)",
            flush=True,
        )


if __name__ == "__main__":
    main()
