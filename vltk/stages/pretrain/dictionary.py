"""What a pretraining run takes from a dictionary."""

from vltk.batches.draws import Draws
from vltk.batches.examples import Examples
from vltk.batches.switching import Switcher, read_dictionary
from vltk.errors import UsageError
from vltk.progress import say
from vltk.systems.presets import Preset
from vltk.systems.specialised.m3p import M3pPreset

SURVEYED_TEXTS = 10_000


def switcher_for(preset: Preset, training: Examples) -> Switcher | None:
    if not preset.dictionary:
        if isinstance(preset, M3pPreset):
            say("pretrain: captions are not code-switched, since there is no --set dictionary=FILE.")
        return None
    switcher = Switcher(
        read_dictionary(preset.dictionary), preset.switch_caption_share, preset.switch_word_share
    )
    if not (known := switcher.known_share(training.spread(SURVEYED_TEXTS).texts())):
        raise UsageError(
            f"The dictionary {preset.dictionary} has none of the captions' words: begin each line with one."
        )
    say(f"pretrain: the dictionary translates {known:.0%} of the captions' words.")
    return switcher


def with_switched(texts: list[str], switcher: Switcher | None) -> list[str]:
    """All that a vocabulary should be built from."""
    return texts + switcher(texts, Draws(0, 0)) if switcher else texts
