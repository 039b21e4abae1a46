"""Text to WordPiece tokens, with a published vocabulary or one built from the training text."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import tokenizers
import torch
from tokenizers.models import WordPiece
from tokenizers.normalizers import BertNormalizer
from tokenizers.pre_tokenizers import BertPreTokenizer

from vltk.batches.streams import Layout, Stream
from vltk.errors import UsageError, VltkError

SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
CONTINUES = "##"
SUFFIXES = 200  # common word endings, which keep an unseen form of a known word short
CHARACTERS_PER_TOKEN = 100  # WordPiece's longest word, so text past this many per token is never reached


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True  # a caption that spells "[MASK]" is text like any other
        self.backend = backend
        ids = [i for i in map(backend.token_to_id, ("[CLS]", "[SEP]", "[MASK]")) if i is not None]
        if len(ids) < 3:
            raise UsageError("The tokenizer lacks [CLS], [SEP] or [MASK]: choose one in the style of BERT's.")
        self.start_id, self.end_id, self.mask_id = ids
        self.size: int = backend.get_vocab_size()
        self.continues_word = np.zeros(self.size, bool)  # by token id
        self.continues_word[
            [i for token, i in backend.get_vocab().items() if token.startswith(CONTINUES)]
        ] = True

    @classmethod
    def load(cls, name: str) -> "Tokenizer":
        """From a tokenizer.json, a folder that has one, or a model on the Hugging Face Hub."""
        path = Path(name) / "tokenizer.json" if Path(name).is_dir() else Path(name)
        read = tokenizers.Tokenizer.from_file if path.exists() else tokenizers.Tokenizer.from_pretrained
        try:
            backend = read(str(path) if path.exists() else name)
        except Exception as error:  # the library raises nothing narrower
            reason = str(error).strip().splitlines()[0].rstrip(".")
            cure = "check the name and the network, or build one with --set tokenizer=own"
            raise VltkError(f"The tokenizer {name} could not be loaded ({reason}): {cure}.") from error
        return cls(backend)

    @classmethod
    def build(cls, texts: Iterable[str], size: int) -> "Tokenizer":
        """Characters, common endings, then the commonest words.

        The library's own trainer breaks ties at random, so one seed would not give one model.
        """
        normalizer, splitter = BertNormalizer(), BertPreTokenizer()
        words: Counter[str] = Counter()
        for chunk, count in Counter(chunk for text in texts for chunk in text.split()).items():
            for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(chunk)):
                words[word] += count
        starts = Counter(character for word in words for character in word)
        insides = Counter(CONTINUES + character for word in words for character in word[1:])
        endings = Counter(CONTINUES + word[-n:] for word in words for n in (2, 3, 4) if len(word) > n + 2)
        pieces = [
            *SPECIAL_TOKENS,
            *_commonest(starts + insides, size // 2),
            *_commonest(endings, min(SUFFIXES, size // 20), least=5),
            *_commonest(words, size, least=2),
        ]
        vocabulary = {piece: i for i, piece in enumerate(list(dict.fromkeys(pieces))[:size])}
        backend = tokenizers.Tokenizer(WordPiece(vocabulary, unk_token="[UNK]"))
        backend.normalizer, backend.pre_tokenizer = normalizer, splitter
        return cls(backend)

    def to_json(self) -> str:
        return self.backend.to_str()

    def encode(self, texts: Sequence[str], max_tokens: int) -> Stream:
        """Each text as [CLS], its pieces and [SEP], cut to `max_tokens` in all."""
        cut = [text[: max_tokens * CHARACTERS_PER_TOKEN] for text in texts]
        encodings = self.backend.encode_batch_fast(cut, add_special_tokens=False)
        rows = [[self.start_id, *one.ids[: max_tokens - 2], self.end_id] for one in encodings]
        tokens = np.fromiter(chain.from_iterable(rows), np.int64)
        return Stream(torch.from_numpy(tokens), Layout(list(map(len, rows))))


def _commonest(counts: Counter[str], limit: int, least: int = 1) -> list[str]:
    return sorted((key for key in counts if counts[key] >= least), key=lambda key: (-counts[key], key))[
        :limit
    ]
