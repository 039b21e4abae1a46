"""A small model's first weights, chosen from a larger one's: weight selection (Xu et al., 2024)."""

import torch
from torch import Tensor, nn

from vltk.nn.heads import WordHead


@torch.no_grad()
def start_from(small: nn.Module, large: nn.Module) -> None:
    """Whatever has the same name in both is copied, or narrowed if it is a larger parameter in `large`."""
    ours, theirs = small.state_dict(), large.state_dict()
    state = {name: one for name, one in theirs.items() if name in ours and one.shape == ours[name].shape}
    for name, parameter in small.named_parameters():
        if name in theirs and name not in state and _contains(theirs[name].shape, parameter.shape):
            owner = small.get_submodule(name.rpartition(".")[0])
            state[name] = _narrowed(theirs[name], parameter.shape, owner)
    small.load_state_dict(state, strict=False)


def _contains(large: torch.Size, small: torch.Size) -> bool:
    return len(large) == len(small) and all(more >= fewer for more, fewer in zip(large, small, strict=True))


def _narrowed(weight: Tensor, shape: torch.Size, owner: nn.Module) -> Tensor:
    """Channels are taken at even steps. So every layer keeps the same ones, also in each part of a matrix
    that has several side by side, as queries, keys and values are.
    """
    kept = weight
    for axis, (more, fewer) in enumerate(zip(weight.shape, shape, strict=True)):
        are_numbered = axis == 0 and isinstance(owner, nn.Embedding | WordHead)  # words, or positions
        kept = kept.index_select(axis, torch.arange(fewer) * (fewer if are_numbered else more) // fewer)
    if weight.ndim > 1 and isinstance(owner, nn.Linear | nn.Conv2d):  # fewer inputs, to the same variance
        return kept * (weight[0].numel() / kept[0].numel()) ** 0.5
    return kept
