"""The course of distillation: that of pretraining or of fine-tuning, with a teacher beside the model."""

from collections.abc import Iterable
from dataclasses import replace
from typing import cast

import torch

from vltk.devices import PRECISIONS
from vltk.errors import UsageError
from vltk.nn.layers import set_precision
from vltk.nn.narrowing import start_from
from vltk.progress import say
from vltk.stages.distil.request import StudentRequest, TunedStudentRequest
from vltk.stages.finetune.run import FineTuning
from vltk.stages.hardware import Hardware
from vltk.stages.pretrain.run import Pretraining
from vltk.stages.training.history import data_of
from vltk.stages.training.run import Course, Training
from vltk.stages.untrained import ONLY_TASKS
from vltk.store.artifact import Artifact
from vltk.store.output import Output
from vltk.systems.system import System
from vltk.tasks.tuned import FineTuned, tuned_for
from vltk.train.ranks import Team
from vltk.train.saved import load_model, which_weights
from vltk.train.teaching import Teacher


class Distilling(Training):
    request: StudentRequest

    def open_inputs(self) -> list[Artifact] | None:
        assert self.request.init
        if not self.paths:
            if not (own := data_of(self.request.init)):
                raise UsageError("An imported model has no data of its own: name what to teach with --data.")
            self.paths = [one.path for one in own]
        return super().open_inputs()

    def plan(self, inputs: list[Artifact], out: Output, hardware: Hardware, team: Team) -> Course:
        trained = self.request.init
        assert trained
        which_weights(trained, best=False, average=False)
        model, course = load_model(trained.path), super().plan(inputs, out, hardware, team)
        student = course.model
        if (ours := _parameters(student)) >= (theirs := _parameters(model)):
            raise UsageError(
                f"The student would have {ours:,} parameters, and its teacher has {theirs:,}: choose a "
                "smaller --size, or lower its width or layers with --set."
            )
        for stream, width in model.data.widths.items():
            if (given := student.data.widths.get(stream, width)) != width:
                raise UsageError(
                    f"The teacher's {stream} are {width:,} wide, and these are {given:,}: "
                    "give --data features like those that it was trained on."
                )
        model.idle |= set(model.objectives) - set(student.objectives)
        for name in tuned_for(model):
            cast(FineTuned, model).task(name).settings = cast(FineTuned, student).task(name).settings
        start_from(student, model)  # which also gives it the features' scale, and any codes that are targets
        set_precision(model.to(hardware.device), PRECISIONS[hardware.precision])
        teacher = Teacher(model, self.request.teaching)
        teacher.teach(student.to(hardware.device))
        with torch.no_grad():
            losses = [name for trial in (course.trial, *course.other_trials()) for name in student(trial)]
        _announce(losses, teacher.guided)
        details = {ONLY_TASKS: list(course.config.tasks)} if course.config.tasks else {}
        return replace(course, teacher=model, details=course.details | details)


class PretrainedDistilling(Distilling, Pretraining):
    pass


class TunedDistilling(Distilling, FineTuning):
    request: TunedStudentRequest


def _parameters(model: System) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _announce(losses: Iterable[str], guided: set[str]) -> None:
    if not guided:
        raise UsageError(
            f"A teacher has no choice among classes to pass on in {', '.join(losses)}: distil the pretrained "
            "model, and fine-tune that student."
        )
    say(f"distil: the teacher guides {', '.join(sorted(guided))}.")
    if alone := [name for name in losses if name not in guided]:
        say(f"distil: the data alone teaches {', '.join(alone)}.")
