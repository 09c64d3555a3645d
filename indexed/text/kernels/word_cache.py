"""The ids of the words that a worker has seen, in a hash table.

A slot is four int64. The first two are the key: a short word's bytes and size, or a long word's hash and
size. The other two hold three ids, or a place in `overflow` if the last is negative, and then the number of
ids and a Unigram path's margin. `overflow` has a long word's bytes after its ids, so no hash is trusted.
"""

from numba import int64

from indexed.text.kernels import (
    OVERFLOW_SIZE,
    USED_OVERFLOW,
    USED_SLOTS,
    WORDS_IN_BLOCK,
)
from indexed.text.kernels.primitives import (
    Bytes,
    Int32s,
    Int64s,
    called,
    inlined,
    load64,
    prefetch,
    scrambled,
    slot_of,
    store64,
)

_SHORT_WORD, LONGEST_CACHED = 15, 255
IDS_IN_SLOT = 3
_MARGIN_UNIT, _LARGEST_MARGIN = 2.0**-12, 2047.0


@inlined
def _first_bytes(text: Bytes, start: int, count: int) -> int:
    """Up to 8 bytes. Two shifts, since one by 64 would be undefined."""
    return load64(text, start) & ~(-1 << 4 * count << 4 * count)


@inlined
def _short_key(text: Bytes, start: int, size: int) -> tuple[int, int]:
    head = min(size, 8)
    return _first_bytes(text, start, head), _first_bytes(text, start + 8, size - head) | size << 56


@inlined
def _long_key(text: Bytes, start: int, size: int) -> tuple[int, int]:
    digest = load64(text, start + size - 8)
    for at in range(start, start + size - 8, 8):
        digest = scrambled(digest)
        digest = digest ^ (digest >> 29 & 0x7FFFFFFFF) ^ load64(text, at)
    return digest, size | -1 << 56


@inlined
def _home(low: int, high: int, mask: int) -> int:
    return 4 * slot_of(scrambled(high) ^ low ^ low >> 35, mask)


@inlined
def _holds_word(overflow: Int32s, place: int, text: Bytes, start: int, size: int) -> bool:
    differences = load64(overflow, 4 * place + size - 8) ^ load64(text, start + size - 8)
    for offset in range(0, size - 8, 8):
        differences |= load64(overflow, 4 * place + offset) ^ load64(text, start + offset)
    return differences == 0


@inlined
def find_slot(
    text: Bytes, start: int, size: int, key: Int64s, cache: Int64s, mask: int, overflow: Int32s
) -> int:
    """The slot that holds the word, or the free one in which it belongs. `key` is its row of the block."""
    slot = key[2]
    while cache[slot + 1]:
        if cache[slot] == key[0] and cache[slot + 1] == key[1]:
            count = cache[slot + 3] >> 32 & 255
            if size <= _SHORT_WORD or _holds_word(overflow, cache[slot + 2] + count, text, start, size):
                break
        slot = (slot + 4) & (4 * mask)
    return slot


@called
def remember(
    text: Bytes,
    start: int,
    size: int,
    key: Int64s,
    ids: Int32s,
    count: int,
    margin: float,
    cache: Int64s,
    mask: int,
    overflow: Int32s,
    usage: Int64s,
) -> None:
    # A full cache starts afresh. The common words are soon back.
    if 4 * usage[USED_SLOTS] > 3 * mask or usage[USED_OVERFLOW] + 512 > usage[OVERFLOW_SIZE]:
        for place in range(4 * mask + 4):
            cache[place] = 0
        usage[USED_SLOTS] = usage[USED_OVERFLOW] = 0
    slot = find_slot(text, start, size, key, cache, mask, overflow)
    if cache[slot + 1]:
        return
    cache[slot], cache[slot + 1] = key[0], key[1]
    summary = (count | int64(min(max(margin, 0.0), _LARGEST_MARGIN) / _MARGIN_UNIT) << 8) << 32
    usage[USED_SLOTS] += 1
    if count <= IDS_IN_SLOT and size <= _SHORT_WORD:
        cache[slot + 2], cache[slot + 3] = load64(ids, 0), int64(ids[2]) & 0xFFFFFFFF | summary
        return
    place = usage[USED_OVERFLOW]
    cache[slot + 2], cache[slot + 3] = place, summary | -1 << 63
    for offset in range(count):
        overflow[place + offset] = ids[offset]
    place += count
    if size > _SHORT_WORD:
        for offset in range(0, size, 8):
            store64(overflow, 4 * place + offset, load64(text, start + offset))
        place += (size + 3) >> 2
    usage[USED_OVERFLOW] = place


@called
def prepare_block(
    text: Bytes,
    words: Int32s,
    first: int,
    stop: int,
    cache: Int64s,
    mask: int,
    overflow: Int32s,
    block: Int64s,
    doubts: Int64s,
) -> int:
    """Note the words' keys and slots, and ask for their memory, so that the waits for it overlap.

    Lists in `doubts` the words that are not in their first slot, and returns how many there are.
    """
    for number in range(first, stop):
        start = int64(words[2 * number])
        size = int64(words[2 * number + 1]) - start
        if 0 < size <= _SHORT_WORD:
            low, high = _short_key(text, start, size)
        elif 0 < size <= LONGEST_CACHED:
            low, high = _long_key(text, start, size)
        else:
            low, high = -1, -1  # No slot has this key.
        row, slot = 3 * (number - first), _home(low, high, mask)
        block[row], block[row + 1], block[row + 2] = low, high, slot
        prefetch(cache, 8 * slot)
    count = 0
    for number in range(stop - first):
        slot = block[3 * number + 2]
        prefetch(overflow, 4 * (cache[slot + 2] & cache[slot + 3] >> 63))
        doubts[count] = number
        count += int64((cache[slot] ^ block[3 * number]) | (cache[slot + 1] ^ block[3 * number + 1]) != 0)
    return count


@called
def copy_common_words(
    number: int, stop: int, block: Int64s, cache: Int64s, out: Int32s, at: int
) -> tuple[int, int]:
    """Go on for as long as each word's first slot holds it, and all of its ids."""
    row = 3 * (number % WORDS_IN_BLOCK)
    while number < stop:
        slot = block[row + 2]
        summary = cache[slot + 3]
        if (cache[slot] ^ block[row]) | (cache[slot + 1] ^ block[row + 1]) | summary >> 63:
            break
        store64(out, 4 * at, cache[slot + 2])
        store64(out, 4 * at + 8, summary)
        at += summary >> 32 & 255
        number, row = number + 1, row + 3
    return number, at


@inlined
def margin_of(summary: int) -> float:
    return (summary >> 40 & 0x7FFFFF) * _MARGIN_UNIT


@inlined
def copy_ids(slot: int, cache: Int64s, overflow: Int32s, out: Int32s, at: int) -> tuple[int, float]:
    """Write a slot's ids, and perhaps a few bytes more. Returns their number and the path's margin."""
    count = cache[slot + 3] >> 32 & 255
    if cache[slot + 3] < 0:
        for offset in range(0, 4 * count, 32):
            for part in range(offset, offset + 32, 8):
                store64(out, 4 * at + part, load64(overflow, 4 * cache[slot + 2] + part))
    else:
        store64(out, 4 * at, cache[slot + 2])
        store64(out, 4 * at + 8, cache[slot + 3])
    return count, margin_of(cache[slot + 3])
