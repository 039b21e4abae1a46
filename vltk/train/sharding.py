"""Giving each rank of a team a slice of every weight, with FSDP2."""

import torch
from torch import nn

from vltk.nn.encoders import Stage
from vltk.nn.layers import full_precision_parameters
from vltk.tasks.tuned import FineTuned
from vltk.train.ranks import Team


def shard(model: nn.Module, team: Team, dtype: torch.dtype) -> None:
    """Each layer's weights are gathered in `dtype` as it runs. The few that stay in fp32 are kept whole."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

    mesh = init_device_mesh(next(model.parameters()).device.type, (team.size,))
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    whole = set(full_precision_parameters(model))
    stages = [module for module in model.modules() if isinstance(module, Stage)]
    for module in [*(layer for stage in stages for layer in stage.layers), model]:
        fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=whole)
    if isinstance(model, FineTuned):
        register_fsdp_forward_method(model, "predictions")
