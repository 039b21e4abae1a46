"""How likely a language model finds a text, with no image."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from vltk.batches.tokenizer import Tokenizer
from vltk.features.checkpoint import Checkpoint
from vltk.features.pretrained import load_transformers

MAX_TOKENS = 128


class Fluency:
    def __init__(self, name: str, device: torch.device) -> None:
        self.model = load_transformers(Checkpoint.named(name), "AutoModelForCausalLM", device, torch.float32)
        self.tokenizer, self.device = Tokenizer.load(name), device

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> Tensor:
        """Each text's mean log-probability a token, which ranks them as perplexity does."""
        encoded, scores = self.tokenizer.encode(texts, MAX_TOKENS), []
        has_start = self.tokenizer.start_id < self.tokenizer.known_size
        for framed in encoded.values.to(self.device).split(encoded.layout.lengths.tolist()):
            tokens = framed[not has_start : -1]
            logits = self.model(tokens[None]).logits[0]
            scores.append(-F.cross_entropy(logits[:-1], tokens[1:]).nan_to_num())
        return torch.stack(scores)
