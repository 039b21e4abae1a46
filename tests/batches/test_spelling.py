import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vltk.batches.spelling import choose_pieces, spell, tokenizer_of, writable
from vltk.batches.tokenizer import Tokenizer

TEXTS = [
    "Zwei Männer (20 Jahre) tragen „weiße“ T-Shirts, an der Straße.",
    "L'été, qu'est-ce qu'il fait ? [MASK] ##x",
    "Žlutý kůň běží . 一只狗在草地上跑。",
]


def there_and_back(tokenizer, text):
    return spell(tokenizer, tokenizer.encode([text], 500).values[1:])


@settings(max_examples=30, derandomize=True)
@given(st.text(sorted({*"".join(TEXTS), "\t"}), max_size=80))
def test_a_built_vocabulary_spells_any_text_of_its_characters_as_it_was(text):
    tokenizer = tokenizer_of(choose_pieces(2 * TEXTS, 150))
    for one in (text, *TEXTS):
        assert there_and_back(tokenizer, one) == " ".join(one.split())


def test_the_pieces_do_not_depend_on_chance_or_order_and_hold_common_words():
    texts = [f"Straße {number} ab{number % 7}" for number in range(300)]
    assert choose_pieces(texts, 60) == choose_pieces(texts[::-1], 60)
    assert " Straße" in choose_pieces(texts, 60)


@pytest.mark.parametrize(
    "text", ["a man's black-and-white dog (a pug) can't sit, and/or pay $5.50!", "the dogs ' bowl at 3:30."]
)
def test_wordpiece_gets_back_its_likeliest_spacing(text):
    assert there_and_back(Tokenizer.build([text], 100), text) == text


def test_only_text_and_the_end_can_be_written():
    tokenizer = Tokenizer.build(["a b"], 100)
    assert {*map(tokenizer.backend.id_to_token, writable(tokenizer))} == {"a", "b", "[SEP]"}
