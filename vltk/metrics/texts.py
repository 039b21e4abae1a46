"""Generated text: captions by COCO's protocol, and translations."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from vltk.metrics import bleu
from vltk.metrics.cider import Cider
from vltk.metrics.examples import Findings, Paired
from vltk.metrics.measures import mean
from vltk.metrics.moses import moses_words
from vltk.metrics.ngrams import ORDERS, References, lengths_of
from vltk.metrics.ptb import caption_words
from vltk.metrics.rouge import rouge_l

Tokeniser = Callable[[str], list[str]]


def captioning(examples: Paired, tokenised: bool = False) -> Findings:
    """With `tokenised`, the texts are only split at spaces, as nlg-eval does."""
    split: Tokeniser = str.split if tokenised else caption_words
    candidates = list(map(split, examples.predicted))
    truths = [list(map(split, captions)) for captions in examples["captions"]]
    references, images, lengths = References(truths), np.arange(len(truths)), lengths_of(candidates)
    shared = references.compare(candidates, images)
    counts = bleu.statistics(references, shared, lengths)
    measures = {f"bleu{order}": bleu.coco_bleu(counts, order) for order in range(1, ORDERS + 1)}
    measures["rouge_l"] = mean(list(map(rouge_l, candidates, truths)))
    measures["cider"] = mean(Cider(references).scores(shared, lengths, images))
    return measures, {
        "references": int(references.sizes.sum()),
        "candidate_words": int(lengths.sum()),
        "tokens": "split at spaces" if tokenised else "Penn Treebank, lower case, without punctuation",
        "cider": "CIDEr-D, with document frequencies from these references",
        "scale": "0-100, but for cider: 0-1000",
    }


def translation(examples: Paired, tokenised: bool = False) -> Findings:
    """`bleu4` is Multi30k's convention. With `tokenised`, both sides are in its `lc.norm.tok` form."""
    truths, language = [[text] for text in examples["translation"]], examples.only("language")
    split: Tokeniser = str.split if tokenised else partial(moses_words, language=language)
    measures = {
        "bleu4": bleu.corpus_bleu(bleu_counts(examples.predicted, truths, split), smooth=False),
        "sacrebleu": bleu.corpus_bleu(bleu_counts(examples.predicted, truths, bleu.words_13a), smooth=True),
    }
    return measures, {
        **({"language": language} if language else {}),
        "bleu4": f"{'split at spaces' if tokenised else 'lower case, Moses tokens'}, no smoothing",
        "sacrebleu": "sacreBLEU's defaults: cased, 13a tokens, exponential smoothing",
    }


def bleu_counts(texts: Sequence[str], truths: Sequence[Sequence[str]], split: Tokeniser) -> np.ndarray:
    candidates, references = list(map(split, texts)), References([list(map(split, row)) for row in truths])
    shared = references.compare(candidates, np.arange(len(candidates)))
    return bleu.statistics(references, shared, lengths_of(candidates))
