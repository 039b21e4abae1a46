from functools import cache

import numpy as np
import pytest
import tokenizers
from transformers import AutoTokenizer

from vltk.batches.tokenizer import Tokenizer
from vltk.errors import VltkError
from vltk.systems.presets import BERT_TOKENIZER

TEXTS = ["A dog runs.", "Two dogs run, and a café closes!", "一只狗 runs"]
ROBERTA = "FacebookAI/roberta-base"
SENTENCEPIECE = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

published = cache(Tokenizer.load)


def pieces(tokenizer, text, max_tokens=20):
    return [tokenizer.backend.id_to_token(i) for i in tokenizer.encode([text], max_tokens).values.tolist()]


def test_berts_vocabulary_gives_the_tokens_that_transformers_gives():
    expected = AutoTokenizer.from_pretrained(BERT_TOKENIZER)(TEXTS, truncation=True, max_length=9).input_ids
    stream = Tokenizer.load(BERT_TOKENIZER).encode(TEXTS, 9)
    assert [row.tolist() for row in stream.values.split(stream.layout.lengths.tolist())] == expected


@pytest.mark.parametrize("name", [ROBERTA, SENTENCEPIECE])
def test_other_tokenizers_give_the_tokens_that_transformers_gives(name):
    theirs, ours = AutoTokenizer.from_pretrained(name), published(name)
    stream = ours.encode(TEXTS, 9)
    rows = [row.tolist() for row in stream.values.split(stream.layout.lengths.tolist())]
    assert rows == theirs(TEXTS, truncation=True, max_length=9).input_ids
    assert (ours.mask_id, ours.size) == (theirs.mask_token_id, len(theirs))
    assert not {"<mask>", "</s>"} & set(pieces(ours, "a <mask> or </s>")[:-1])


@pytest.mark.parametrize("name", [BERT_TOKENIZER, ROBERTA, SENTENCEPIECE, "google-t5/t5-small"])
def test_words_are_found_whatever_marks_them(name):
    tokenizer = published(name)
    tokens = tokenizer.encode(["xylophonists juggle, zigzagging"], 40).values.numpy()
    words = np.split(tokens, np.flatnonzero(~tokenizer.continues(tokens)))[2:-1]
    assert len(tokens) > 8
    assert [tokenizer.backend.decode(word).strip() for word in words] == [
        "xylophonists",
        "juggle",
        ",",
        "zigzagging",
    ]


def test_a_word_may_be_marked_at_its_end():
    vocabulary = {"d": 0, "o": 1, "g</w>": 2, "a</w>": 3}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], end_of_word_suffix="</w>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = Tokenizer(backend)
    tokens = tokenizer.encode(["a dog a"], 20).values.numpy()
    assert tokens.tolist() == [4, 3, 0, 1, 2, 3, 5]  # it has no start or end of its own
    assert np.flatnonzero(tokenizer.continues(tokens)).tolist() == [3, 4]
    assert (tokenizer.mask_id, tokenizer.size) == (6, 7)


def test_a_folder_with_only_a_word_list_is_read_and_one_with_nothing_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(VltkError, match="has no tokenizer"):
        Tokenizer.load(str(tmp_path))
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n狗\ndog\n", encoding="utf-8")
    assert pieces(Tokenizer.load(str(tmp_path)), "Dog狗") == ["[CLS]", "dog", "狗", "[SEP]"]


def test_a_built_vocabulary_keeps_common_words_whole_and_spells_the_rest():
    tokenizer = Tokenizer.build(2 * TEXTS, 200)
    assert pieces(tokenizer, "A CAFÉ ☃") == ["[CLS]", "a", "cafe", "[UNK]", "[SEP]"]
    assert pieces(tokenizer, "dogo") == ["[CLS]", "dog", "##o", "[SEP]"]


def test_a_built_vocabulary_depends_only_on_the_text_and_survives_saving(tmp_path):
    (tmp_path / "tokenizer.json").write_text(Tokenizer.build(2 * TEXTS, 40).to_json(), encoding="utf-8")
    loaded = Tokenizer.load(str(tmp_path))
    assert loaded.backend.get_vocab() == Tokenizer.build(2 * TEXTS[::-1], 40).backend.get_vocab()
    assert loaded.size <= 40


def test_a_caption_cannot_spell_a_special_token():
    assert not {"[MASK]", "[SEP]"} & set(pieces(Tokenizer.load(BERT_TOKENIZER), "a [MASK] or [SEP]")[:-1])


def test_a_huge_caption_is_cut():
    assert pieces(Tokenizer.build(2 * TEXTS, 200), "dog " * 10**6, 4) == ["[CLS]", "dog", "dog", "[SEP]"]


def test_a_file_that_is_no_tokenizer_is_a_clear_error(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(VltkError, match="could not be loaded"):
        Tokenizer.load(str(tmp_path))
