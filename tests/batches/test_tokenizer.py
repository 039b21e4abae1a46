import pytest
from transformers import AutoTokenizer

from vltk.batches.tokenizer import Tokenizer
from vltk.errors import VltkError
from vltk.systems.presets import BERT_TOKENIZER

TEXTS = ["A dog runs.", "Two dogs run, and a café closes!", "一只狗 runs"]


def pieces(tokenizer, text, max_tokens=20):
    return [tokenizer.backend.id_to_token(i) for i in tokenizer.encode([text], max_tokens).values.tolist()]


def test_berts_vocabulary_gives_the_tokens_that_transformers_gives():
    expected = AutoTokenizer.from_pretrained(BERT_TOKENIZER)(TEXTS, truncation=True, max_length=9).input_ids
    stream = Tokenizer.load(BERT_TOKENIZER).encode(TEXTS, 9)
    assert [row.tolist() for row in stream.values.split(stream.layout.lengths.tolist())] == expected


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
