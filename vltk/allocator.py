"""Keeping freed tensors for reuse.

By default glibc hands a large block back to the system, and faulting it in again, 4 kB at a time, can take
longer than computing what it holds.
"""

import ctypes
import os
import platform

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -2, -3, -4  # from glibc's malloc.h
NEVER = -1


def reuse_freed_memory(largest_bytes: int | None = None) -> None:
    """Keep blocks up to this size, or all, on the heap. It holds for the rest of the process."""
    if platform.libc_ver()[0] != "glibc":
        return
    if largest_bytes is None:
        settings = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: NEVER, M_TOP_PAD: 64 << 20}
    else:
        settings = {M_MMAP_THRESHOLD: largest_bytes, M_TRIM_THRESHOLD: 512 << 20, M_TOP_PAD: largest_bytes}
    for setting, value in settings.items():
        ctypes.CDLL(None).mallopt(setting, value)


def use_huge_pages() -> None:
    """Fault large tensors in 2 MB at a time. Torch reads this when it makes its first tensor.

    Training leaves it off: it reuses its memory anyway, and the alignment makes its heap a third larger.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
