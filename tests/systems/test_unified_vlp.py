import numpy as np
import pytest
import torch

from tests import made_up
from tests.made_up import TOKENIZER
from vltk.batches.streams import CAUSAL, OPEN


def word_states(model, text, visual, causal, rows):
    text = text.with_spans(np.full(len(text.values), CAUSAL if causal else OPEN))
    return model.fuse(model.encode_text(text), model.encode_images(visual), rows).words


@pytest.mark.parametrize("causal", [True, False])
@torch.no_grad()
def test_only_the_bidirectional_mask_lets_a_word_see_later_ones(causal):
    model, visual = made_up.model("unified-vlp").eval(), made_up.batch(2).visual

    def states(last_word):
        text = TOKENIZER.encode(["the cat sits", f"a red dog runs on {last_word}"], 20)
        return word_states(model, text, visual, causal, np.arange(5, 13))

    unchanged = torch.isclose(states("grass"), states("water"), atol=1e-6).all(1).tolist()
    # The first state is that of the [SEP] among the regions, which must not see the caption at all.
    assert unchanged == [causal] * 6 + [False] * 2


@torch.no_grad()
def test_causal_words_see_the_image():
    model, text = made_up.model("unified-vlp").eval(), TOKENIZER.encode(["a dog"], 20)
    first, second = (
        word_states(model, text, made_up.batch(1, seed=s).visual, True, np.array([1])) for s in (0, 1)
    )
    assert not torch.allclose(first, second, atol=1e-3)


def test_each_caption_hides_one_to_three_tokens_and_sometimes_its_end():
    batch = made_up.batch(200)
    chosen, layout = made_up.model("unified-vlp", word_share=0.4).choose_words(batch), batch.text.layout
    assert set(np.bincount(layout.owners, chosen)) == {1, 2, 3}
    assert chosen[layout.lasts].any()
    assert not chosen[layout.firsts].any()
