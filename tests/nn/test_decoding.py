from itertools import product

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.decoding import Gpt2, peer_generate
from vltk.batches.draws import Draws
from vltk.batches.streams import CAUSAL, OPEN, UNSEEN, Layout, Stream, join
from vltk.errors import UsageError
from vltk.nn.decoding.decoder import Decoder
from vltk.nn.decoding.generators import DecoderGenerator, Guided, StackGenerator
from vltk.nn.decoding.search import Strategy, search
from vltk.nn.encoders import Stack
from vltk.nn.layers import Linear, Shape, initialise

WORDS, END, START, MASK = 12, 3, 1, 2
STRATEGIES = [Strategy(), Strategy(beams=3, length_penalty=1.5), Strategy(temperature=1, samples=2)]


class Uncached:
    """A generator that knows only `logits(prompt, tokens)`."""

    device = torch.device("cpu")

    def __init__(self, prompts, logits):
        self.prompts, self.rows, self.logits = prompts, np.arange(prompts), logits

    def next_logits(self, written):
        each = [
            [self.logits(row, beam) for beam in beams] for row, beams in zip(self.rows, written, strict=True)
        ]
        return torch.stack([torch.stack(beams) for beams in each])

    def keep(self, rows):
        self.rows = self.rows[rows]

    def follow(self, parents):
        pass


class Model(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.kind, shape = kind, Shape(16, 2, norm="pre" if kind == "causal" else "post")
        self.stage = (Decoder if kind == "decoder" else Stack)(shape, 2)
        self.words, self.places, self.owners = (nn.Embedding(40, 16) for _ in range(3))
        self.head = Linear(16, WORDS)
        initialise(self, 0.4)
        layout = Layout([5, 1, 17, 3], np.full(26, CAUSAL if kind == "causal" else OPEN))
        self.prompts = Stream(torch.randn(26, 16), layout)

    def embed(self, tokens, places, prompts):
        return self.words(tokens) + self.places(torch.tensor(places)) + self.owners(torch.tensor(prompts))

    def text(self, prompt, tokens, places=None, spans=None):
        places = np.arange(len(tokens)) if places is None else places
        vectors = self.embed(torch.tensor(tokens, dtype=torch.long), places, np.full(len(tokens), prompt))
        return Stream(
            vectors, Layout([len(tokens)], np.full(len(tokens), CAUSAL) if spans is None else spans)
        )

    def logits(self, number, written):
        prompt, tokens = self.prompts.select(np.array([number])), written.tolist()
        if self.kind == "decoder":
            return self.head(self.stage(self.text(number, [START, *tokens]), prompt)[-1:])[0]
        text = self.text(number, tokens + [MASK] * (self.kind == "masks"))
        return self.head(self.stage(join(prompt, text))[-1:])[0]

    def generator(self):
        if self.kind == "decoder":
            return DecoderGenerator(self.stage, self.prompts, self.embed, self.head, START)
        mask = MASK if self.kind == "masks" else None
        return StackGenerator(self.stage, self.prompts, self.embed, self.head, mask)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("kind", ["prefix", "causal", "masks", "decoder"])
def test_cached_decoding_equals_uncached(kind, strategy):
    model = Model(kind)
    cached, uncached = (
        search(one, 18, END, strategy) for one in (model.generator(), Uncached(4, model.logits))
    )
    assert [one.tokens.tolist() for one in cached] == [one.tokens.tolist() for one in uncached]
    assert [one.log_probability for one in cached] == pytest.approx(
        [one.log_probability for one in uncached], abs=1e-3
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_guided_search_keeps_both_caches_in_step(strategy):
    prompted, unprompted = Model("causal"), Model("prefix")

    def logits(*place):
        return 3 * prompted.logits(*place) - 2 * unprompted.logits(*place)

    guided = Guided(prompted.generator(), unprompted.generator(), 3)
    cached, uncached = (search(one, 6, END, strategy) for one in (guided, Uncached(4, logits)))
    assert [one.tokens.tolist() for one in cached] == [one.tokens.tolist() for one in uncached]


def test_unseen_masks_give_every_steps_logits_in_one_pass():
    model, tokens = Model("masks"), [7, 4, 9, 5]
    interleaved = [one for token in tokens for one in (MASK, token)]
    text = model.text(0, interleaved, np.arange(8) // 2, np.tile([UNSEEN, CAUSAL], 4))
    together = model.head(model.stage(join(model.prompts.select(np.array([0])), text))[-8::2])
    apart = [model.logits(0, torch.tensor(tokens[:length])) for length in range(4)]
    torch.testing.assert_close(together, torch.stack(apart), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("beams", "penalty"), [(1, 0.0), (2, 0.0), (4, 0.4), (3, 1.0)])
def test_greedy_and_beam_search_write_what_transformers_gpt2_writes(beams, penalty):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 40, "initializer_range": 0.2}
    end = 8  # which these weights write now and then
    peer = GPT2LMHeadModel(GPT2Config(vocab_size=WORDS, bos_token_id=START, eos_token_id=end, **sizes)).eval()
    prompts = [np.random.default_rng(length).integers(4, WORDS, size=length) for length in range(1, 13)]
    ours = search(Gpt2(peer).generator(prompts), 12, end, Strategy(beams, penalty))
    options = {"length_penalty": penalty, "early_stopping": "never"} if beams > 1 else {}
    theirs = peer_generate(peer, prompts, 12, num_beams=beams, **options).tolist()
    theirs = [row[: row.index(end) + 1] if end in row else row for row in theirs]
    assert [one.tokens.tolist() for one in ours] == theirs
    assert len(set(map(len, theirs))) > 1 or penalty == 1


@pytest.mark.parametrize("penalty", [0, 1, 3])
def test_enough_beams_find_the_best_of_all_texts(penalty):
    table = torch.randn(4, 4, 4, generator=torch.Generator().manual_seed(1)).log_softmax(2)

    def logits(_, written):
        return table[len(written), written[-1] if len(written) else 0]

    def rank(text):
        return sum(logits(0, text[:at])[text[at]] for at in range(len(text))) / len(text) ** penalty

    texts = {text[: text.index(END) + 1] if END in text else text for text in product(range(4), repeat=4)}
    (found,) = search(Uncached(1, logits), 4, END, Strategy(beams=256, length_penalty=penalty))
    assert tuple(found.tokens) == max(texts, key=rank)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, [0, 1, 4, 2, 3]),
        ({"temperature": 0.5}, [0, 1, 16, 4, 9]),
        ({"temperature": 1e-60}, [0, 0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 2}, [0, 0, 4, 0, 3]),
        ({"temperature": 1, "top_p": 0.75}, [0, 0, 4, 2, 3]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.75}, [0, 0, 4, 0, 3]),
    ],
)
def test_samples_follow_the_tempered_and_filtered_distribution(options, weights):
    logits = torch.tensor([0.0, 1, 4, 2, 3]).log()
    found = search(Uncached(1, lambda *_: logits), 1, None, Strategy(samples=4000, **options))
    shares = np.bincount([one.tokens[0] for one in found], minlength=5) / len(found)
    assert shares == pytest.approx(np.array(weights) / sum(weights), abs=0.025)
    assert list(shares > 0) == [weight > 0 for weight in weights]


def test_a_sample_follows_its_seed_and_place_whatever_else_is_in_the_batch():
    def sample(seed, places):
        generator = Uncached(len(places), lambda *_: torch.zeros(WORDS))
        found = search(generator, 8, END, Strategy(temperature=1), Draws(seed, 0), np.array(places))
        return [one.tokens.tolist() for one in found]

    assert sample(0, [5]) == sample(0, [2, 5, 7])[1:2]
    assert sample(0, [5]) not in (sample(1, [5]), sample(0, [2]))


@pytest.mark.parametrize(
    "options", [{"beams": 0}, {"beams": 2, "temperature": 1}, {"top_k": 5}, {"top_p": 0}]
)
def test_settings_that_would_be_ignored_or_cannot_work_are_refused(options):
    with pytest.raises(UsageError, match="do not fit"):
        Strategy(**options)
