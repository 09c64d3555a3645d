"""Named arrays in one file: a JSON header, then each array's bytes, aligned for mapping."""

import json
import math
from collections.abc import Mapping
from typing import BinaryIO

import numpy as np

from indexed.errors import FormatError
from indexed.storage.source import open_source

_MAGIC = b"INDEXED ARRAYS 1"
_ALIGNMENT = 64


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def write_arrays(file: BinaryIO, arrays: Mapping[str, np.ndarray]) -> None:
    header = json.dumps({name: [array.dtype.str, array.shape] for name, array in arrays.items()}).encode()
    parts = [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data for array in arrays.values()]
    for part in (memoryview(_MAGIC + len(header).to_bytes(8, "little") + header), *parts):
        file.write(part)
        file.write(bytes(_padded(len(part)) - len(part)))


def read_arrays(path: str, *, mmap: bool) -> dict[str, np.ndarray]:
    """Read-only arrays, which hold no file descriptor."""
    source = open_source(path)
    content = source.mapped() if mmap else source.read(0, source.size)
    source.release()
    content.flags.writeable = False
    start = len(_MAGIC) + 8
    end = start + int.from_bytes(content[len(_MAGIC) : start].tobytes(), "little")
    arrays = {}
    try:
        if content[: len(_MAGIC)].tobytes() != _MAGIC or end > source.size:
            raise ValueError("no header")
        for name, (dtype, shape) in json.loads(content[start:end].tobytes()).items():
            start = _padded(end)
            end = start + math.prod(shape) * np.dtype(dtype).itemsize
            arrays[name] = content[start:end].view(dtype).reshape(shape)
        if _padded(end) != source.size:
            raise ValueError("wrong size")
    except (ValueError, TypeError, AttributeError) as error:
        raise FormatError(f"{path} is damaged: {error}") from None
    return arrays
