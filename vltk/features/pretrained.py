"""Loading a transformers or timm model from safetensors alone: no pickle and no code from the checkpoint."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from safetensors import SafetensorError

from vltk.errors import UsageError, VltkError
from vltk.features.checkpoint import WEIGHTS, Checkpoint
from vltk.features.interface import Size

# Left at random, these would not touch the states that vltk reads.
UNREAD = ("pooler.", "masked_spec_embed", "mask_token", "num_batches_tracked")


def load_transformers(
    checkpoint: Checkpoint, class_name: str, device: torch.device, dtype: torch.dtype
) -> torch.nn.Module:
    """The checkpoint as transformers' `class_name` (such as `AutoModel`) builds it, frozen."""
    import transformers

    with quiet_transformers():
        try:
            model, report = getattr(transformers, class_name).from_pretrained(
                checkpoint.folder(),
                use_safetensors=True,
                trust_remote_code=False,
                local_files_only=True,
                dtype=dtype,
                output_loading_info=True,
            )
        except SafetensorError as error:
            raise VltkError(
                f"The weights of {checkpoint.name} are damaged ({error}): save or download the model again."
            ) from error
        except (ValueError, RuntimeError, OSError, ImportError) as error:
            raise refusal(checkpoint, error) from error
    if missing := sorted(key for key in report["missing_keys"] if not any(part in key for part in UNREAD)):
        raise VltkError(f"{checkpoint.name} has no {missing[0]}: it is not the model that its config names.")
    return model.to(device).eval().requires_grad_(False)


def load_timm(checkpoint: Checkpoint, size: Size, device: torch.device) -> torch.nn.Module:
    """In fp32, built for inputs of `size`."""
    import timm

    config = checkpoint.settings("config.json")
    settings = config.get("pretrained_cfg", config)
    is_resized = settings.get("fixed_input_size") and tuple(settings["input_size"][1:]) != size
    file = checkpoint.file(WEIGHTS)  # timm prefers this file to any pickle beside it
    try:
        model = timm.create_model(
            f"local-dir:{file.parent}", pretrained=True, **({"img_size": size} if is_resized else {})
        )
    except SafetensorError as error:
        raise VltkError(f"{file} is damaged ({error}): save or download the model again.") from error
    except (ValueError, TypeError, RuntimeError, AssertionError) as error:
        raise refusal(checkpoint, error) from error
    return model.to(device).eval().requires_grad_(False)


def in_precision(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Products in `dtype`, for a library's model whose weights and norms stay in fp32."""
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def counting_flops() -> Any:
    from torch.utils.flop_counter import FlopCounterMode

    return FlopCounterMode(display=False)


def refusal(checkpoint: Checkpoint, error: Exception) -> UsageError:
    if "trust_remote_code" in str(error):
        return UsageError(f"{checkpoint.name} needs code of its own, which vltk never runs: choose another.")
    cause = (str(error).strip() or type(error).__name__).splitlines()[0].partition(". ")[0].rstrip(".")
    return UsageError(f"{checkpoint.name} cannot be used here ({cause}): choose another model.")


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Without its progress bars and its reports of the heads that are left unused."""
    from transformers.utils import logging as reports

    level: Any = reports.get_verbosity()
    had_bars = reports.is_progress_bar_enabled()
    reports.set_verbosity(logging.CRITICAL)
    reports.disable_progress_bar()
    try:
        yield
    finally:
        reports.set_verbosity(level)
        if had_bars:
            reports.enable_progress_bar()
