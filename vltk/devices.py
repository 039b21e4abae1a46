"""Where a model runs, and in which precision."""

import os
import shutil
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch

from vltk.errors import UsageError, unknown

PRECISIONS = {"bf16": torch.bfloat16, "fp32": torch.float32}


def choose_device(name: str | None = None) -> torch.device:
    """The named device, or else the first of CUDA, MPS and the CPU that is present."""
    present = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    present += ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    wanted = "cuda:0" if name == "cuda" else name or present[0]
    if wanted not in present:
        raise UsageError(f"There is no device {name!r} here: choose from {', '.join(present)}.")
    return torch.device(wanted)


def choose_precision(name: str | None, device: torch.device) -> str:
    """The named precision, or else bf16 where the hardware has instructions for it."""
    if name is None:
        return "bf16" if _has_bf16(device) else "fp32"
    if name not in PRECISIONS:
        raise unknown("precision", name, PRECISIONS)
    return name


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@cache
def has_onednn() -> bool:
    """Whether this CPU has oneDNN's fast kernels, for fused layers and for int8."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


@cache
def can_run_triton(device: torch.device) -> bool:
    """It builds a small C extension, and many compute nodes have nothing to build that with."""
    return (
        device.type == "cuda"
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and find_spec("triton") is not None
        and Path(sysconfig.get_path("include"), "Python.h").exists()
        and bool(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))
    )
