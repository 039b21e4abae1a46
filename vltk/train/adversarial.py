"""VILLA's adversarial training (Gan et al., 2020), for any system and any task.

A step's gradient is the mean over `adversarial_steps` rounds of that of: the losses on perturbed input, plus
`agreement` times the symmetric divergence of their predictions from the clean ones. The perturbations start
at zero, and climb that same objective between rounds.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from itertools import count

import numpy as np
import torch
from torch import Tensor, nn

from vltk.batches.loader import Batch
from vltk.batches.streams import Layout, on_device_of, take
from vltk.errors import UsageError
from vltk.nn.perturbation import Side, perturbing
from vltk.objectives.losses import Loss
from vltk.systems.presets import Preset
from vltk.train.ranks import Team

Forward = Callable[[nn.Module, Batch], dict[str, Loss]]
ROW = "batch row"  # a mark: where a token stands in the global batch's text, however often it is selected


def divergence(first: Tensor, second: Tensor) -> Tensor:
    """KL both ways between the softmaxes of two sets of logits, summed over rows."""
    first, second = first.float().log_softmax(-1), second.float().log_softmax(-1)
    # A choice that is ruled out has a logit of minus infinity in both.
    return ((first.exp() - second.exp()) * (first - second).nan_to_num(0, 0, 0)).sum()


class Perturbation:
    """A vector for each token of a stream."""

    def __init__(self, layout: Layout, like: Tensor) -> None:
        self._layout = layout
        self.vectors = torch.zeros(len(layout.owners), like.shape[1], device=like.device, requires_grad=True)

    @property
    def slope(self) -> Tensor:
        return torch.zeros_like(self.vectors) if self.vectors.grad is None else self.vectors.grad

    def ascend(self, slope: Tensor, distance: float) -> None:
        """Each sequence's vectors together move by `distance`."""
        owners = on_device_of(slope, self._layout.owners)
        norms = slope.new_zeros(len(self._layout)).index_add(0, owners, slope.square().sum(1)).sqrt()
        step = distance * slope / norms.clamp(min=1e-12)[owners, None]
        self.vectors = (self.vectors.detach() + step).requires_grad_()


class Adversary:
    """One batch's rounds. No graph outlives a pass, so they need no more memory than an ordinary step.

    A divergence has two sides. A perturbed round differentiates its own, and a last, clean round the other.
    """

    def __init__(self, preset: Preset, batch: Batch, team: Team, forward: Forward) -> None:
        self._preset, self._team, self._forward = preset, team, forward
        self._distances = {"text": preset.adversarial_text, "images": preset.adversarial_images}
        # In pretraining a caption may be a negative in any part, so all the parts share its perturbation.
        if isinstance(batch, Batch):
            batch = replace(batch, text=batch.text.with_marks(**{ROW: np.arange(len(batch.tokens))}))
        self.batch, self.is_last_round = batch, False
        self.perturbations: dict[tuple[Side, Hashable], Perturbation] = {}
        self._predictions: dict[tuple[int, str], list[Tensor]] = defaultdict(list)  # a part's, in each round

    def rounds(self) -> Iterator[float]:
        """Each round's share of the gradient. The first and the last are both clean, and split one share."""
        steps = self._preset.adversarial_steps
        yield 0.5 / steps
        for _ in range(steps - 1):
            self._ascend()
            yield 1 / steps
        self.is_last_round = True
        yield 0.5 / steps

    def forward(self, model: nn.Module, part: Batch) -> dict[str, Loss]:
        start, calls = int(part.places[0]), count()

        def perturb(side: Side, vectors: Tensor, layout: Layout) -> Tensor:
            if not self._distances[side]:
                return vectors
            rows = layout.marks.get(ROW)
            key = side, ROW if rows is not None else (start, next(calls), layout.lengths.tobytes())
            if key not in self.perturbations:
                self.perturbations[key] = Perturbation(layout if rows is None else part.text.layout, vectors)
            added = self.perturbations[key].vectors
            return (vectors + (added if rows is None else take(added, rows))).to(vectors.dtype)

        with perturbing(None if self.is_last_round else perturb):
            losses = self._forward(model, part)
        for name, loss in losses.items():
            if loss.logits is None or not torch.is_grad_enabled():
                continue
            earlier = self._predictions[start, name]
            others, factor = (earlier[1:], 2) if self.is_last_round else (earlier[:1], 1)
            penalty = factor * self._preset.agreement * sum(divergence(loss.logits, one) for one in others)
            losses[name] = replace(loss, total=loss.total + penalty)
            earlier.append(loss.logits.detach())
        return losses

    def _ascend(self) -> None:
        if not self.perturbations:
            raise UsageError(
                "Adversarial training has nothing to perturb, since vltk does not reach into a tower that "
                "runs in another library: raise adversarial_text or adversarial_images for the other side."
            )
        for (side, place), perturbation in self.perturbations.items():
            slope = self._team.add_up(perturbation.slope) if place == ROW else perturbation.slope
            perturbation.ascend(slope, self._distances[side])
