"""What a pretraining run takes from its captions' scene graphs."""

from collections.abc import Callable, Sequence

from vltk.batches.examples import Examples
from vltk.batches.graphs import SceneGraphs
from vltk.batches.parsing import Graph
from vltk.progress import say
from vltk.store.artifact import Artifact
from vltk.systems.fusion_presets import FusionPreset
from vltk.systems.presets import Preset
from vltk.systems.two_streams.mvptr import MvptrPreset


def graphs_to_mask(preset: Preset, inputs: Sequence[Artifact]) -> Callable[[Examples], list[Graph]] | None:
    if isinstance(preset, FusionPreset) and preset.node_share and preset.mlm_weight:
        return SceneGraphs(inputs, preset.parser, preset.max_tokens).of
    return None


def common_phrases(preset: Preset, inputs: Sequence[Artifact], training: Examples) -> list[list[str]]:
    if not (isinstance(preset, MvptrPreset) and preset.phrases):
        return []
    graphs = SceneGraphs(inputs, preset.parser, preset.max_tokens)
    found = graphs.common_phrases(training, preset.phrase_captions, preset.parsed_captions)
    say(f"pretrain: {len(found):,} phrases are in {preset.phrase_captions} captions or more.")
    return list(map(list, found))
