"""What a dtype code means. Writers disagree on codes 6 to 8, so the files have to settle it."""

from bisect import bisect_right

import numpy as np

from indexed.errors import OptionError
from indexed.format.dtypes import MEGATRON_DTYPES
from indexed.format.header import OVERFLOW, Header, damage_error
from indexed.storage.source import ByteSource

# Megatron's meaning comes first; the rest are NeoX's, fairseq's and DeepSpeed's.
_OTHER_MEANINGS = {6: ["f4", "u2"], 7: ["u4", "f8"], 8: ["u8"], 9: ["u4"], 10: ["u8"]}
# Read as a float32, a bit pattern below this is smaller than 1e-19.
_SMALLEST_LIKELY_FLOAT_BITS = 1 << 29
_SAMPLE_WORDS = 1024


def code_meanings(code: int) -> list[np.dtype]:
    """Each type for which some writer uses this code, Megatron's first."""
    megatrons = [MEGATRON_DTYPES[code]] if code in MEGATRON_DTYPES else []
    return megatrons + [np.dtype(name) for name in _OTHER_MEANINGS.get(code, [])]


def resolve_dtype(header: Header, idx: ByteSource, data: ByteSource, chosen: np.dtype | None) -> np.dtype:
    """The type of the tokens. `chosen` is the user's word on it, which the files must allow."""
    code = header.dtype_code
    meanings = code_meanings(code)
    if not meanings:
        raise damage_error(idx, f"it has the unknown dtype code {code}")

    width = header.token_width if header.is_tnt else _pointer_step(header, idx)
    if width is not None:
        meanings = [dtype for dtype in meanings if dtype.itemsize == width]
        if not meanings:
            raise damage_error(idx, f"dtype code {code} never has {width:g} bytes a token")
    elif header.sequences and chosen is None:
        # Only the last sequence has tokens, so they are the whole .bin.
        tokens = header.columns["lengths"].item(idx, header.sequences - 1)
        meanings = [dtype for dtype in meanings if dtype.itemsize * tokens == data.size] or meanings[:1]

    if chosen is not None:
        if chosen not in meanings:
            raise OptionError(f"{idx.path} holds {' or '.join(map(str, meanings))}, not dtype {chosen}")
        return chosen
    if meanings == [np.float32, np.uint32] and _looks_like_integers(data):
        return meanings[1]
    return meanings[0]


def _pointer_step(header: Header, idx: ByteSource) -> float | None:
    """Bytes per token in the first sequence that has tokens and a successor."""
    lengths, pointers = header.columns["lengths"], header.columns["pointers"]
    count = header.sequences
    if count > 1 and pointers.item(idx, 1) > 0:
        successor = 1
    else:
        successor = bisect_right(range(count), False, key=lambda at: pointers.item(idx, at) != 0)
    if successor == count:
        return None
    length = lengths.item(idx, successor - 1)
    if length <= 0:
        raise damage_error(idx, "its pointers do not follow from its lengths")
    if (pointer := pointers.item(idx, successor)) < 0:
        raise damage_error(idx, f"sequence {successor} starts at byte {pointer}. {OVERFLOW}")
    return pointer / length


def _looks_like_integers(data: ByteSource) -> bool:
    words = data.size // 4
    count = min(words, _SAMPLE_WORDS)
    places = (0, (words - count) // 2, words - count)
    largest = max(data.read(4 * at, 4 * count).view(np.uint32).max(initial=0) for at in places)
    return bool(0 < largest < _SMALLEST_LIKELY_FLOAT_BITS)
