"""transformers' T5 as a tower."""

import math

import torch

from vltk.batches.tokenizer import Tokenizer
from vltk.convert.families import Tower
from vltk.convert.names import Tensors
from vltk.convert.source import Source
from vltk.nn.t5 import BUCKETS, FARTHEST
from vltk.systems.designs import TextDesign

POSITIONS = 512  # those that it was trained on
FIRST_SENTINEL = "<extra_id_0>"
# What vltk's T5 has, under the names of the config.
FIXED = {
    "feed_forward_proj": "relu",
    "relative_attention_num_buckets": BUCKETS,
    "relative_attention_max_distance": FARTHEST,
}


def t5(source: Source) -> Tower:
    config = source.config
    width, heads, depth = config["d_model"], config["num_heads"], config["num_layers"]
    for name, own in (FIXED | {"d_kv": width // heads, "num_decoder_layers": depth}).items():
        if config[name] != own:
            raise source.refusal(f"its {name} is {config[name]}, and the first T5's is {own}")
    tokenizer = Tokenizer.load(source.name)
    design = TextDesign(
        norm="pre",
        eps=config["layer_norm_epsilon"],
        activation="relu",
        widened=config["d_ff"],
        vocabulary=max(config["vocab_size"], tokenizer.size),
        positions=POSITIONS,
    )

    def attention(theirs: str, ours: str, around: str) -> Tensors:
        query, key, value, out = (source.take(f"{theirs}.{part}.weight") for part in "qkvo")
        return {
            f"{ours}.qkv.weight": torch.cat(
                [query * math.sqrt(width // heads), key, value]
            ),  # T5 does not scale
            f"{ours}.out.weight": out,
            f"{around}.norm.weight": source.take(f"{theirs.rpartition('.')[0]}.layer_norm.weight"),
        }

    def read() -> Tensors:
        words = source.take("shared.weight")
        words = torch.cat([words, words.new_zeros(design.vocabulary - len(words), width)])
        # T5 has no start or mask token. It starts to write from padding, and masks with sentinels.
        words[tokenizer.start_id] = words[config["pad_token_id"]]
        words[tokenizer.mask_id] = words[tokenizer.backend.token_to_id(FIRST_SENTINEL) or tokenizer.mask_id]
        found: Tensors = {}
        for side in ("encoder", "decoder"):
            first = f"{side}.block.0.layer.0.SelfAttention"
            found[f"{side}_distances.weight"] = source.take(f"{first}.relative_attention_bias.weight")
            found[f"{side}.final_norm.weight"] = source.take(f"{side}.final_layer_norm.weight")
            for number in range(depth):
                theirs, ours = f"{side}.block.{number}.layer", f"{side}.layers.{number}"
                kinds = {ours: "SelfAttention"} | (
                    {f"{ours}.cross": "EncDecAttention"} if side == "decoder" else {}
                )
                for at, (ours, kind) in enumerate(kinds.items()):
                    found |= attention(
                        f"{theirs}.{at}.{kind}", f"{ours}.attention", f"{ours}.around_attention"
                    )
                network = f"{theirs}.{len(kinds)}"
                found[f"{ours}.widen.weight"] = source.take(f"{network}.DenseReluDense.wi.weight")
                found[f"{ours}.narrow.weight"] = source.take(f"{network}.DenseReluDense.wo.weight")
                found[f"{ours}.around_network.norm.weight"] = source.take(f"{network}.layer_norm.weight")
        return {"embedder.words.weight": words} | {f"t5.{name}": one for name, one in found.items()}

    return Tower(source, {"width": width, "heads": heads, "layers": depth}, design, read, tokenizer)
