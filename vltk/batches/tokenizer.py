"""Text to tokens, with any published tokenizer or a WordPiece vocabulary built from the training text."""

import json
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain

import numpy as np
import tokenizers
import torch
from tokenizers.models import WordPiece
from tokenizers.normalizers import BertNormalizer
from tokenizers.pre_tokenizers import BertPreTokenizer

from vltk.batches.streams import Layout, Stream
from vltk.errors import UsageError, VltkError
from vltk.features.checkpoint import Checkpoint
from vltk.features.pretrained import quiet_transformers
from vltk.store.files import on_disk
from vltk.store.paths import as_path, is_remote

SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
CONTINUES = "##"
SUFFIXES = 200  # common word endings, which keep an unseen form of a known word short
CHARACTERS_PER_TOKEN = 100  # WordPiece's longest word, so text past this many per token is never reached

STARTS = ("[CLS]", "<s>", "<|startoftext|>", "<|begin_of_text|>", "<bos>")
ENDS = ("[SEP]", "</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>")
MASKS = ("[MASK]", "<mask>")
SPACE_MARKS = ("Ġ", "▁")  # which begin a word in byte-level BPE and in SentencePiece
FIRST_UNSPACED = "\u2e80"  # where the Chinese and Japanese scripts begin, in which each piece is a word
OLDER_VOCABULARIES = ("vocab.txt", "vocab.json", "spiece.model", "sentencepiece.bpe.model", "spm.model")


class Tokenizer:
    """A start, end or mask token that a vocabulary lacks gets an id past its last."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True  # a caption that spells "[MASK]" is text like any other
        self.backend = backend
        self.known_size: int = max(backend.get_vocab().values(), default=-1) + 1
        spare = iter(range(self.known_size, self.known_size + 4))

        def find(names: Sequence[str], framing: Sequence[int] = ()) -> int:
            ids = [*framing, *(i for i in map(backend.token_to_id, names) if i is not None)]
            return ids[0] if ids else next(spare)

        before, after = self.framing()
        self.start_id, self.end_id, self.mask_id = find(STARTS, before), find(ENDS, after[-1:]), find(MASKS)
        self.size = next(spare)

    def framing(self) -> tuple[list[int], list[int]]:
        """The tokens that its publisher puts before and after a text."""
        text = tokenizers.Encoding()
        text.pad(1, pad_id=self.known_size)  # stands for any text
        ids = self.backend.post_process(text).ids
        at = ids.index(self.known_size)
        return ids[:at], ids[at + 1 :]

    @classmethod
    def load(cls, name: str) -> "Tokenizer":
        """From a tokenizer.json, or from a model's folder or name on the Hugging Face Hub."""
        if is_remote(path := as_path(name)):
            with on_disk(path) as local:
                return cls.load(str(local))
        if not path.is_file():
            checkpoint = Checkpoint.named(name)
            if not checkpoint.has("tokenizer.json"):
                return cls(_from_older_files(checkpoint))
            path = checkpoint.file("tokenizer.json")
        try:
            backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise _unloadable(name, error) from error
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

    def extended(self, texts: Iterable[str], size: int) -> "Tokenizer":
        """One that `build` made, with the pieces of these texts that it lacks after its own."""
        state, new = json.loads(self.to_json()), Tokenizer.build(texts, size).backend.get_vocab()
        vocabulary = state["model"]["vocab"]
        for piece in sorted(new.keys() - vocabulary, key=new.__getitem__)[: max(size - len(vocabulary), 0)]:
            vocabulary[piece] = len(vocabulary)
        return Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(state)))

    def to_json(self) -> str:
        return self.backend.to_str()

    def encode(self, texts: Sequence[str], max_tokens: int) -> Stream:
        """Each text as its start token, its pieces and its end token, cut to `max_tokens` in all."""
        cut = [text[: max_tokens * CHARACTERS_PER_TOKEN] for text in texts]
        encodings = self.backend.encode_batch_fast(cut, add_special_tokens=False)
        special = {self.start_id, self.end_id, self.mask_id}  # to SentencePiece, "</s>" is also a piece
        pieces = ([i for i in one.ids[: max_tokens - 2] if i not in special] for one in encodings)
        rows = [[self.start_id, *row, self.end_id] for row in pieces]
        tokens = np.fromiter(chain.from_iterable(rows), np.int64)
        return Stream(torch.from_numpy(tokens), Layout(list(map(len, rows))))

    def encode_pairs(self, firsts: Sequence[str], seconds: Sequence[str], max_tokens: int) -> Stream:
        """Start, first, end, second, end, with the mark `segment`. The longer of the two is cut first."""
        sides = [self.encode(texts, max_tokens).unpack() for texts in (firsts, seconds)]
        room, rows, segments = max_tokens - 3, [], []
        for one, other in zip(*sides, strict=True):
            one = one[1:-1][: max(room - (len(other) - 2), room // 2)]
            other = other[1:-1][: room - len(one)]
            rows.append(np.concatenate([[self.start_id], one, [self.end_id], other, [self.end_id]]))
            segments.append(np.arange(len(rows[-1])) >= len(one) + 2)
        return Stream.pack(rows).with_marks(segment=np.concatenate(segments).astype(np.int64))

    def continues(self, tokens: np.ndarray) -> np.ndarray:
        """Whether each of the tokens of encoded texts belongs to the same word as the one before it."""
        may_continue, may_go_on = self._joins
        return may_continue[tokens] & np.append(False, may_go_on[tokens[:-1]])

    @cached_property
    def _joins(self) -> np.ndarray:
        """[2, size]: whether a token joins the one before it, and the one after it."""
        model = json.loads(self.to_json())["model"]
        prefix, suffix = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")
        joins = np.zeros((2, self.size), bool)
        for token, number in self.backend.get_vocab().items():
            if prefix:
                joins[:, number] = token.startswith(prefix), True
            elif suffix:
                joins[:, number] = True, not token.endswith(suffix)
            elif model["type"] != "WordLevel":
                begins = token.startswith(SPACE_MARKS) or _stands_alone(token[:1])
                joins[:, number] = not begins, not _stands_alone(token[-1:])
        joins[:, [self.start_id, self.end_id]] = False
        return joins


def _stands_alone(character: str) -> bool:
    return character in string.punctuation or character >= FIRST_UNSPACED


def _from_older_files(checkpoint: Checkpoint) -> tokenizers.Tokenizer:
    if not any(map(checkpoint.has, OLDER_VOCABULARIES)):
        raise UsageError(
            f"{checkpoint.name} has no tokenizer: save the model's own beside it with `save_pretrained`."
        )
    for filename in ("merges.txt", "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"):
        checkpoint.has(filename)  # which downloads it
    from transformers import AutoTokenizer

    folder = checkpoint.file("config.json").parent
    try:
        with quiet_transformers():
            loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        return loaded.backend_tokenizer
    except (ValueError, OSError, ImportError, AttributeError) as error:
        raise _unloadable(checkpoint.name, error) from error


def _unloadable(name: str, error: Exception) -> VltkError:
    reason = str(error).strip().partition("\n")[0].rstrip(".")
    return VltkError(
        f"The tokenizer {name} could not be loaded ({reason}): save it again, or choose another."
    )


def _commonest(counts: Counter[str], limit: int, least: int = 1) -> list[str]:
    common = (key for key in counts if counts[key] >= least)
    return sorted(common, key=lambda key: (-counts[key], key))[:limit]
