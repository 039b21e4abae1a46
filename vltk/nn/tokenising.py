"""VX2TEXT's differentiable tokenisation: a row of features becomes the names of its likeliest classes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vltk.nn.layers import Linear

LEAST_SCORE = 1e-7  # about the least that half precision stores
RIDGE = 1e-3


class ClassTokeniser(nn.Module):
    """The forward pass has the hard choice, and the backward pass a softmax in its place.

    Gumbel `noise` makes the choice a draw in training. A `temperature` of 0 leaves the classifier as it is.
    """

    def __init__(
        self, feature_width: int, classes: int, count: int, noise: float, temperature: float
    ) -> None:
        super().__init__()
        self.count, self.noise, self.temperature = min(count, classes), noise, temperature
        self.classifier = Linear(feature_width, classes)

    @torch.no_grad()
    def fit(self, features: Tensor, scores: Tensor) -> None:
        """Become the linear classifier that gave the first columns of the features these probabilities."""
        logits = scores.double().clamp(min=LEAST_SCORE).log()
        rows = F.pad(features.double(), (0, 1), value=1)
        solution = torch.linalg.solve(
            rows.T @ rows + RIDGE * torch.eye(rows.shape[1]), rows.T @ (logits - logits.mean(1, keepdim=True))
        )
        self.classifier.weight.zero_()[:, : features.shape[1]] = solution[:-1].T
        self.classifier.bias.copy_(solution[-1])

    def forward(self, features: Tensor, names: Tensor) -> Tensor:
        """[rows, count, width], the likeliest first. `names` are the classes' [classes, width] embeddings."""
        logits = F.linear(features.float(), self.classifier.weight.float(), self.classifier.bias.float())
        if self.training and self.noise:
            logits = logits - self.noise * torch.empty_like(logits).exponential_().clamp_(min=1e-20).log_()
        chosen = logits.topk(self.count).indices
        tokens = names.index_select(0, chosen.flatten()).unflatten(0, chosen.shape)
        if not (self.temperature and torch.is_grad_enabled()):
            return tokens
        # Each token is a choice among the classes that the likelier ones left.
        is_taken = F.one_hot(chosen, logits.shape[1]).cumsum(1).bool()
        is_taken = F.pad(is_taken[:, :-1], (0, 0, 1, 0))  # [rows, count, classes]
        shares = (logits[:, None] / self.temperature).masked_fill(is_taken, -torch.inf).softmax(2)
        blend = shares @ names.detach()
        return tokens + (blend - blend.detach())
