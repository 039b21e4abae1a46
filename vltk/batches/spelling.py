"""Tokens back to text, and a vocabulary for written text that loses neither case nor spacing."""

import re
from collections.abc import Iterable, Sequence

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers

from vltk.batches.tokenizer import CONTINUES, SPECIAL_TOKENS, Tokenizer

WORDS = r" ?\w{1,64}| ?[^\w ]"  # a piece keeps the space before it
# WordPiece sets every mark apart. In English, these are the spaces that were most likely not there.
ADDED_SPACES = re.compile(
    r" (?=[.,!?;:%)\]])|(?<=[(\[$#]) "
    r"|(?<=\w) (?=[-/] \w)|(?<=\w [-/]) (?=\w)"
    r"|(?<=\w) (?=' (?:s|t|d|m|re|ve|ll|clock)\b)|(?<=\w ') (?=(?:s|t|d|m|re|ve|ll|clock)\b)"
    r"|(?<=\d [.,:]) (?=\d)"
)


def choose_pieces(texts: Iterable[str], size: int) -> list[str]:
    """Every character of the texts, and then their commonest pieces by byte-pair merges, up to `size`."""
    backend = _keeping_spaces(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=size, min_frequency=2, special_tokens=list(SPECIAL_TOKENS), show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    numbers = backend.get_vocab()
    return sorted(numbers, key=numbers.__getitem__)


def tokenizer_of(pieces: Sequence[str]) -> Tokenizer:
    """It takes the longest piece that fits, so the pieces alone define it."""
    numbers = {piece: number for number, piece in enumerate(pieces)}
    return Tokenizer(
        _keeping_spaces(models.WordPiece(numbers, unk_token="[UNK]", continuing_subword_prefix=""))
    )


def _keeping_spaces(model: models.Model) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence(
        [normalizers.Replace(Regex(r"\s+"), " "), normalizers.Strip(), normalizers.Prepend(" ")]
    )
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(WORDS), "isolated")
    backend.decoder = decoders.Fuse()
    return backend


def spell(tokenizer: Tokenizer, tokens: Iterable[int]) -> str:
    backend, words = tokenizer.backend, [int(one) for one in tokens if one != tokenizer.end_id]
    if backend.decoder is None or isinstance(backend.decoder, decoders.WordPiece):
        spaced = " ".join(backend.id_to_token(one) or "" for one in words).replace(f" {CONTINUES}", "")
        return ADDED_SPACES.sub("", spaced.removeprefix(CONTINUES))
    return " ".join(backend.decode(words).split())


def writable(tokenizer: Tokenizer) -> list[int]:
    """The ids that stand for text, and the end token."""
    backend = tokenizer.backend
    special = {number for number, token in backend.get_added_tokens_decoder().items() if token.special}
    ordinary = {number for piece, number in backend.get_vocab().items() if piece not in SPECIAL_TOKENS}
    return sorted(ordinary - special - {tokenizer.start_id, tokenizer.mask_id} | {tokenizer.end_id})
