"""Read-only memory maps that hold no file descriptor.

Python's mmap module keeps a descriptor per map, so a blend of thousands of datasets would pass
`ulimit -n`. The system call has no such need.
"""

import ctypes
import mmap
import os
import weakref
from pathlib import Path

import numpy as np

from indexed.errors import OptionError

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_MAP_FAILED = ctypes.c_void_p(-1).value
_LIMIT_FILE, _MAPS_FILE = Path("/proc/sys/vm/max_map_count"), Path("/proc/self/maps")
# For libraries that are yet to be loaded, threads and large arrays.
_SPARE_MAPS = 1000


class _Pages:
    """The owner of a map. Every array that views it keeps it alive."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, True)}
        # Not at exit, when other threads may still be reading.
        weakref.finalize(self, _libc.munmap, address, size).atexit = False


def check_room_for_maps(count: int) -> None:
    """Refuse now if Linux would refuse one of `count` more maps later."""
    try:
        limit, used = int(_LIMIT_FILE.read_text()), _MAPS_FILE.read_bytes().count(b"\n")
    except OSError:
        return  # Other systems have no such limit.
    if used + count + _SPARE_MAPS > limit:
        raise OptionError(
            f"these datasets need {count:,} more memory maps, and this process has {used:,} of the "
            f"{limit:,} that vm.max_map_count allows, with {_SPARE_MAPS:,} kept spare: raise that limit "
            "with sysctl, merge datasets, or open them with `mmap=False`"
        )


def map_bytes(descriptor: int, size: int) -> np.ndarray:
    """The first `size` bytes of an open file. The descriptor may be closed afterwards."""
    if size == 0:
        return np.frombuffer(b"", np.uint8)
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == _MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return np.asarray(_Pages(address, size))
