"""Process-wide settings of glibc's malloc and Python's garbage collector. The Python API does not apply them."""

import ctypes
import gc
import os
import platform

# Each setting's environment variable, mallopt parameter and maximum value.
_MALLOC_SETTINGS = (("MALLOC_MMAP_THRESHOLD_", -3, 32 << 20), ("MALLOC_TRIM_THRESHOLD_", -1, (1 << 31) - 1))
_PASSES_BETWEEN_FULL_COLLECTIONS = 500


def configure_malloc() -> None:
    """Keep freed memory mapped, to avoid page faults. Call it before importing torch; child processes inherit it."""
    if platform.libc_ver()[0] != "glibc":
        return
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    for name, parameter, value in _MALLOC_SETTINGS:
        if name not in os.environ:
            os.environ[name] = str(value)
            ctypes.CDLL(None).mallopt(parameter, value)


def configure_gc() -> None:
    """Make full collections rare, since each traverses the many long-lived objects that the imports create."""
    gc.set_threshold(*gc.get_threshold()[:2], _PASSES_BETWEEN_FULL_COLLECTIONS)
