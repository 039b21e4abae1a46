"""The gradient of a global batch, which is the same however it is divided among ranks and passes."""

import math
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from vltk.batches.loader import Batch
from vltk.batches.streams import on_device_of, take
from vltk.nn.encoders import skipping_layers
from vltk.objectives.losses import Coupling, Loss
from vltk.systems.system import System
from vltk.train.adversarial import Adversary, Forward
from vltk.train.optimiser import Optimiser
from vltk.train.ranks import Team

Losses = dict[str, Loss]


class Gradients:
    """Computes a rank's part of each batch in passes of at most `micro_batch` examples.

    `varies` says that the steps differ in their objectives.
    """

    def __init__(
        self, model: System, optimiser: Optimiser, team: Team, micro_batch: int, varies: bool = False
    ) -> None:
        self._model, self._optimiser = model.train(), optimiser
        self._team, self._micro_batch = team, micro_batch
        self._varies = varies
        self._replica: DistributedDataParallel | None = None

    def fill(self, batch: Batch) -> dict[str, Tensor]:
        """Fill the gradients, and return the global batch's total and named losses."""
        model, team = self._model, self._team
        if not model.training:  # setting it visits every module, which takes a twentieth of a step on a GPU
            model.train()
        if model.preset.adversarial_steps > 1:
            adversary = Adversary(model.preset, batch, team, _forward)
            parts = self._parts(adversary.batch)
            rounds = [
                self._add(parts, adversary.forward, share, ends_step=adversary.is_last_round)
                for share in adversary.rounds()
            ]
            return rounds[0]  # which is clean
        if len(parts := self._parts(batch)) > 1 or team.size > 1:
            return self._add(parts, _forward)
        losses = _forward(model, batch)
        _backward(total := model.total(losses))
        return {"loss": total.detach()} | {name: loss.mean.detach() for name, loss in losses.items()}

    def _parts(self, batch: Batch) -> list[Batch]:
        """As many on every rank."""
        share = len(batch.image_ids) / self._team.size
        return batch.split(min(math.ceil(share / self._micro_batch), int(share)))

    def _add(
        self, parts: list[Batch], forward: Forward, share: float = 1, ends_step: bool = True
    ) -> dict[str, Tensor]:
        """Add `share` of the global batch's gradient to those so far."""
        model, team = self._model, self._team
        if self._replica is None and team.size > 1 and not self._optimiser.is_sharded:
            has_idle = self._varies or _leaves_weights_idle(model, parts[0].split(len(parts[0].places))[0])
            [on_any_rank] = team.sums(has_idle)  # ranks that differ in this wait for each other for ever
            self._replica = DistributedDataParallel(model, find_unused_parameters=on_any_rank > 0)
        # Each loss is divided by its count in the whole batch, which must be known before any backward pass.
        synchronised = self._replica or model
        is_one_pass = len(parts) == 1 and not model.preset.adaptive
        previews = [forward(synchronised, parts[0])] if is_one_pass else _preview(model, parts, forward)
        names = list(previews[0])
        counts = team.sums(*(sum(losses[name].count for losses in previews) for name in names))
        scales = {name: 1 / (count or 1) for name, count in zip(names, counts, strict=True)}
        coupled = {
            name: self._solve([losses[name].coupling for losses in previews], parts)
            for name in names
            if previews[0][name].coupling
        }

        def global_means(totals: list[Tensor]) -> dict[str, Tensor]:
            means = dict(zip(names, team.add_up(torch.stack(totals).sum(0)), strict=True))
            return means | {name: mean for name, (mean, _) in coupled.items()}

        totals, foreseen = [], None
        if model.preset.adaptive:
            each = [[losses[name].total * scales[name] for name in names] for losses in previews]
            foreseen = global_means(list(map(torch.stack, each)))
        for part in parts:
            is_last = ends_step and part is parts[-1]
            with nullcontext() if is_last or not self._replica else self._replica.no_sync():
                losses = previews[0] if is_one_pass else forward(synchronised, part)
                terms = {name: loss.total * scales[name] for name, loss in losses.items()}
                totals.append(torch.stack(list(terms.values())).detach())
                for name, (_, slopes) in coupled.items():
                    terms[name] = _along(losses[name].coupling, slopes, part.places)
                if is_last:
                    self._optimiser.restore_gradients()
                # DDP and FSDP take the mean over ranks.
                _backward(share * team.size * model.weigh(terms, foreseen))
                if not is_last:
                    self._optimiser.set_gradients_aside()
        if ends_step:
            self._optimiser.average_unsharded_gradients()
        means = global_means(totals)
        return {"loss": model.weigh(means)} | means

    def _solve(
        self, couplings: Sequence[Coupling | None], parts: list[Batch]
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """A loss that couples all the samples, and its gradient with respect to everyone's vectors."""
        found = [coupling for coupling in couplings if coupling]
        places, gathered = np.concatenate([part.places for part in parts]), []
        for pieces in zip(*(coupling.vectors for coupling in found), strict=True):
            own = torch.cat(pieces).detach()
            whole = own.new_zeros(len(parts[0].image_ids), own.shape[1])
            gathered.append(self._team.add_up(whole.index_copy_(0, on_device_of(own, places), own)))
        mean = found[0].loss(*(vectors.requires_grad_() for vectors in gathered)).mean
        return mean.detach(), torch.autograd.grad(mean, gathered, materialize_grads=True)


def _forward(model: nn.Module, batch: Batch) -> Losses:
    torch.manual_seed(int(batch.draws.below(2**53, "dropout")[0] + batch.places[0]))
    return model(batch)


def _backward(total: Tensor) -> None:
    if total.requires_grad:  # not if all that the step's objectives use is frozen
        total.backward()


def _leaves_weights_idle(model: System, batch: Batch) -> bool:
    """DDP must be told to look for those, which slows its every step."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not (total := model.total(model(batch))).requires_grad:
        return True
    return any(gradient is None for gradient in torch.autograd.grad(total, trained, allow_unused=True))


@torch.no_grad()
def _preview(model: System, parts: list[Batch], forward: Forward) -> list[Losses]:
    """Counts seldom depend on the weights, so the layers run only where they or the losses are needed."""
    if not (model.preset.adaptive or model.mines_negatives):
        with skipping_layers():
            previews = [forward(model, part) for part in parts]
        if not any(loss.coupling for loss in previews[0].values()):
            return previews
    return [forward(model, part) for part in parts]


def _along(coupling: Coupling | None, slopes: Sequence[Tensor], places: np.ndarray) -> Tensor:
    """A stand-in for a coupled loss, with the same gradient with respect to one part's vectors."""
    assert coupling
    pairs = zip(coupling.vectors, slopes, strict=True)
    return torch.stack([(vectors * take(slope, places)).sum() for vectors, slope in pairs]).sum()
