"""The text encoder of BERTScore, which is the one part of scoring that needs torch."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from vltk.errors import UsageError, VltkError
from vltk.metrics.bertscore import best_match, measures
from vltk.metrics.measures import Scored, estimate
from vltk.progress import ProgressBar

# The layers that BERTScore's authors found best.
LAYERS = {
    "roberta-large": 17,
    "roberta-base": 10,
    "bert-base-uncased": 9,
    "distilbert-base-uncased": 5,
    "bert-base-multilingual-cased": 9,
    "xlm-roberta-base": 9,
}
BASELINES = {("roberta-large", 17): (0.83150584, 0.8314941, 0.83122575)}  # theirs too, for English
EXAMPLES_AT_ONCE, BATCH = 256, 64


class Encoder:
    def __init__(self, choice: str) -> None:
        """`choice` is a Hub name or a folder, with `:LAYER` if it is not among `LAYERS`."""
        name, _, layer = choice.rpartition(":") if choice.rpartition(":")[2].isdecimal() else (choice, "", "")
        if not layer and name.rpartition("/")[2] not in LAYERS:
            raise UsageError(
                f"BERTScore has no usual layer for {name}: name one, as in --bertscore {name}:9."
            )
        self.name, self.layer = name, int(layer or LAYERS[name.rpartition("/")[2]])
        try:
            self.tokenizer, self.model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
        except (OSError, ValueError) as error:
            raise VltkError(
                f"{name} cannot be loaded ({str(error).splitlines()[0]}): check the name."
            ) from None
        if self.layer > (depth := self.model.config.num_hidden_layers):
            raise UsageError(f"{name} has {depth} layers, not {self.layer}: choose one of those.")
        if hasattr(getattr(self.model, "encoder", None), "layer"):  # the later ones would run for nothing
            del self.model.encoder.layer[max(self.layer, 1) :]
        self.model.to("cuda" if torch.cuda.is_available() else "cpu").float().eval()

    @torch.inference_mode()
    def states(self, texts: Sequence[str]) -> dict[str, np.ndarray]:
        ordered, found = sorted(set(texts), key=lambda text: (len(text), text)), {}
        space = " " * (self.model.config.model_type == "roberta")  # or its first word would be another token
        for start in range(0, len(ordered), BATCH):
            batch = ordered[start : start + BATCH]
            spaced = [text.strip() and space + text.strip() for text in batch]
            tokens = self.tokenizer(spaced, padding=True, truncation=True, return_tensors="pt")
            output = self.model(**tokens.to(self.model.device), output_hidden_states=True)
            states = torch.nn.functional.normalize(output.hidden_states[self.layer], dim=-1)
            for text, row, mask in zip(batch, states, tokens["attention_mask"].bool(), strict=True):
                found[text] = row[mask].cpu().numpy()
        return found


def bertscore(choice: str, candidates: Sequence[str], references: Sequence[Sequence[str]]) -> Scored:
    encoder, matches = Encoder(choice), []
    with ProgressBar("BERTScore", len(candidates), "examples") as bar:
        for start in range(0, len(candidates), EXAMPLES_AT_ONCE):
            part = slice(start, start + EXAMPLES_AT_ONCE)
            texts, truths = candidates[part], references[part]
            states = encoder.states([*texts, *(text for row in truths for text in row)])
            matches += [
                best_match(states[a], [states[b] for b in row]) for a, row in zip(texts, truths, strict=True)
            ]
            bar.advance(len(texts))
    how = f"{encoder.name}, layer {encoder.layer}, no idf weights"
    baseline = BASELINES.get((encoder.name.rpartition("/")[2], encoder.layer))
    return estimate(measures(matches, baseline), {"bertscore": how})
