"""The course of pretraining."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from vltk.batches.draws import Draws
from vltk.batches.examples import NO_SAMPLE, Examples, modality_of, no_pairs
from vltk.batches.loader import Loader
from vltk.batches.mixture import Ingredient, dataset_of, read_mixture
from vltk.progress import say
from vltk.stages.adopt import refuse_held_out_tars
from vltk.stages.hardware import Hardware
from vltk.stages.pretrain.dictionary import switcher_for, with_switched
from vltk.stages.pretrain.scene_graphs import common_phrases, graphs_to_mask
from vltk.stages.training.history import INHERITS, earlier_stages
from vltk.stages.training.inputs import NO_VALIDATION, as_read_by_system, open_given, order_of
from vltk.stages.training.needs import TRIAL_EXAMPLES
from vltk.stages.training.run import Course, Training
from vltk.stages.training.start import VOCABULARY_TEXTS, Material, start_model
from vltk.store.artifact import Artifact
from vltk.store.output import Output
from vltk.train.ranks import Team
from vltk.train.schedule import check_objectives
from vltk.train.validation import held_out_figures

VALIDATION_EXAMPLES = 2048
MOST_ANSWERS = 9500


class Pretraining(Training):
    def open_inputs(self) -> list[Artifact] | None:
        given = open_given(self.paths, self.request)
        # Refused before hours go into its features.
        if self.request.preset.needs_captions and all(
            modality_of(dataset_of(one)) == "images" for one in given
        ):
            raise no_pairs(dataset_of(given[0]))
        return as_read_by_system(given, self.request, self.execution, self.dry_run)

    def plan(self, inputs: list[Artifact], out: Output, hardware: Hardware, team: Team) -> Course:
        request = self.request
        refuse_held_out_tars(map(dataset_of, inputs), request.train_split)
        # A run keeps the examples that it began with.
        inherits = bool(request.init) and out.manifest.details.get(INHERITS, not out.manifest.details)
        earlier = earlier_stages(request.init) if request.init and inherits else []
        mixture = read_mixture(inputs, request.train_split, request.val_split, earlier=earlier)
        if not request.preset.reads_questions:
            mixture = [
                replace(
                    part,
                    training=part.training.without_questions(),
                    validation=part.validation.without_questions(),
                )
                for part in mixture
            ]
        order = order_of(mixture, request, team)
        request = replace(request, preset=replace(request.preset, batch_size=order.batch_size))
        training, (held_out, details) = Examples.concat(part.training for part in mixture), _held_out(mixture)
        del mixture  # its copy of the text

        pictured = np.flatnonzero(training["sample"] != NO_SAMPLE)
        switcher = switcher_for(request.preset, training)
        material = Material(
            lambda: with_switched(training.spread(VOCABULARY_TEXTS).texts(), switcher),
            training.every("samples"),
            training.commonest_answers(MOST_ANSWERS),
            phrases=partial(common_phrases, request.preset, inputs, training),
        )
        model, config, visuals = start_model(request, inputs, material, out.path, hardware.cores)
        assert visuals
        check_objectives(model, order.modalities)
        loader = Loader(
            training, visuals, model.tokenizer, model.preset.max_tokens, config.data.answers, hardware.device
        )
        loader.with_spare, loader.graphs_of = model.needs_spare_images, graphs_to_mask(model.preset, inputs)
        loader.switch = switcher
        return Course(
            model,
            config,
            visuals,
            len(training),
            request.budget(order.steps_per_epoch),
            loader.batch(
                pictured[np.linspace(0, len(pictured) - 1, TRIAL_EXAMPLES).astype(int)], Draws(0, 0)
            ),
            lambda run, workers: loader.training(order, run.step, workers, team.rank, team.size),
            partial(held_out_figures, model, replace(loader, examples=held_out)) if held_out else None,
            varies=len(set(order.modalities)) > 1,
            details=details | ({INHERITS: True} if inherits else {}),
        )


def _held_out(mixture: Sequence[Ingredient]) -> tuple[Examples | None, dict[str, object]]:
    """The pairs to validate on, and for the manifest the input and the split that `eval` is to score."""
    paired = [at for at, part in enumerate(mixture) if part.modality == "pairs"]
    if not (validated := [at for at in paired if mixture[at].validation]):
        say(NO_VALIDATION)
        return None, {"scored_input": [*paired, 0][0], "val_split": None}
    examples = Examples.concat(mixture[at].validation for at in validated).spread(VALIDATION_EXAMPLES)
    return examples, {"scored_input": validated[0], "val_split": "+".join(mixture[validated[0]].val_splits)}
