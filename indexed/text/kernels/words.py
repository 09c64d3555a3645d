"""The loop that turns words into ids. Most words come from a cache, and the rest from the model.

A slot of the cache is four int64. The first two are the key: a short word's bytes and size, or a long
word's hash and size. The other two hold three ids, or a place in `overflow`, and then the number of ids
and a Unigram path's margin, under a sign bit that says which.
`overflow` has a long word's bytes after its ids, so no hash is ever trusted.
"""

from numba import int64

from indexed.text.kernels import (
    BYTE_BPE,
    CHARACTER_BPE,
    DOUBLE,
    FIRST_PIECE_SCORE,
    KIND,
    LANE_ROOM,
    LANES,
    LARGEST_SCORE,
    OVERFLOW_SIZE,
    PAIR_MASK,
    RESET_THRESHOLD,
    ROUNDING,
    UNIGRAM,
    USED_OVERFLOW,
    USED_SLOTS,
    WORDPIECE,
    WORDS_IN_BLOCK,
)
from indexed.text.kernels.models import (
    begin_merging,
    best_path,
    end_merging,
    longest_pieces,
    merge_once,
    merge_pairs,
    rounded,
    whole_word,
)
from indexed.text.kernels.primitives import (
    Bytes,
    Floats,
    Int32s,
    Int64s,
    advanced,
    called,
    inlined,
    load64,
    prefetch,
    scrambled,
    slot_of,
    store64,
)

_SHORT_WORD, _LONGEST_CACHED = 15, 255
_IDS_IN_SLOT = 3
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
def _find_slot(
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
def _remember(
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
    slot = _find_slot(text, start, size, key, cache, mask, overflow)
    if cache[slot + 1]:
        return
    cache[slot], cache[slot + 1] = key[0], key[1]
    summary = (count | int64(min(max(margin, 0.0), _LARGEST_MARGIN) / _MARGIN_UNIT) << 8) << 32
    usage[USED_SLOTS] += 1
    if count <= _IDS_IN_SLOT and size <= _SHORT_WORD:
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


@inlined
def _path_holds(margin: float, total: float, size: int, scores: Floats, rounding: int) -> bool:
    """Whether a word's best path from a total of 0 is also its best from `total`.

    Each step of a path adds an error of at most half a unit in the last place. Two paths are compared,
    and the margin was measured with such errors too.
    """
    largest = abs(total) + size * scores[LARGEST_SCORE]
    error = 2 * size * largest * (2.0**-52 if rounding == DOUBLE else 2.0**-23)
    return margin > error and largest < scores[RESET_THRESHOLD]


@called
def _prepare_block(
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
        elif 0 < size <= _LONGEST_CACHED:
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
def _merge_new_words(
    text: Bytes,
    words: Int32s,
    block: Int64s,
    doubts: Int64s,
    doubt_count: int,
    settings: Int64s,
    symbols: Int32s,
    byte_ids: Int32s,
    trie: Int64s,
    pairs: Int64s,
    cache: Int64s,
    mask: int,
    overflow: Int32s,
    usage: Int64s,
    work: Int32s,
    keys: Int32s,
    lanes: Int64s,
) -> None:
    """Put a block's new words in the cache. BPE mostly waits for memory, so they take turns in lanes.

    A row of `lanes` is the lane's number, its word's number and its last merge. The busy lanes come first.
    """
    for lane in range(LANES):
        lanes[3 * lane] = lane
    busy = taken = 0
    while busy or taken < doubt_count:
        while busy < LANES and taken < doubt_count:
            number, taken = doubts[taken], taken + 1
            start = int64(words[2 * number])
            size, key = int64(words[2 * number + 1]) - start, advanced(block, 24 * number)
            if (
                not 0 < size <= _LONGEST_CACHED
                or cache[_find_slot(text, start, size, key, cache, mask, overflow) + 1]
            ):
                continue
            if whole_word(text, start, size, settings, trie) < 0:
                place = 4 * LANE_ROOM * lanes[3 * busy]
                own_work, own_keys = advanced(work, 4 * place), advanced(keys, place)
                begin_merging(
                    text, start, size, settings, symbols, pairs, own_work, LANE_ROOM, own_keys, lanes
                )
                lanes[3 * busy + 1], lanes[3 * busy + 2] = number, -1
                busy += 1
        for row in range(3 * busy - 3, -3, -3):
            lane, number = lanes[row], lanes[row + 1]
            own_work, own_keys = advanced(work, 16 * LANE_ROOM * lane), advanced(keys, 4 * LANE_ROOM * lane)
            start = int64(words[2 * number])
            size = int64(words[2 * number + 1]) - start
            left = merge_once(
                lanes[row + 2], size, 0, pairs, settings[PAIR_MASK], own_work, LANE_ROOM, own_keys, lanes
            )
            lanes[row + 2] = left
            if left < 0:
                count = end_merging(text, start, size, settings, byte_ids, own_work, LANE_ROOM, own_keys, 0)
                _remember(
                    text,
                    start,
                    size,
                    advanced(block, 24 * number),
                    own_keys,
                    count,
                    0.0,
                    cache,
                    mask,
                    overflow,
                    usage,
                )
                busy -= 1
                for column in range(3):
                    lanes[row + column] = lanes[3 * busy + column]
                lanes[3 * busy] = lane


@called
def _copy_common_words(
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


def encode_words(
    text: Bytes,
    words: Int32s,
    groups: Int64s,
    group_count: int,
    out: Int32s,
    made: Int64s,
    settings: Int64s,
    symbols: Int32s,
    byte_ids: Int32s,
    trie: Int64s,
    pairs: Int64s,
    scores: Floats,
    cache: Int64s,
    mask: int,
    overflow: Int32s,
    usage: Int64s,
    work: Int32s,
    room: int,
    keys: Int32s,
    tree: Int64s,
    totals: Floats,
    block: Int64s,
    doubts: Int64s,
    lanes: Int64s,
) -> int:
    """Encode the words of each group, along which a Unigram model adds up its scores.

    Returns the number of ids or, if a word needs more `room`, minus its size.
    """
    kind, rounding, at, prepared = settings[KIND], settings[ROUNDING], 0, 0
    for group in range(group_count):
        total, number, stop = 0.0, groups[group], groups[group + 1]
        while number < stop:
            if number == prepared:
                prepared = min(number + WORDS_IN_BLOCK, groups[group_count])
                found = _prepare_block(text, words, number, prepared, cache, mask, overflow, block, doubts)
                if kind in (BYTE_BPE, CHARACTER_BPE):
                    _merge_new_words(
                        text,
                        advanced(words, 8 * number),
                        block,
                        doubts,
                        found,
                        settings,
                        symbols,
                        byte_ids,
                        trie,
                        pairs,
                        cache,
                        mask,
                        overflow,
                        usage,
                        work,
                        keys,
                        lanes,
                    )
            if kind != UNIGRAM:
                end = min(stop, prepared)
                number, at = _copy_common_words(number, end, block, cache, out, at)
                if number == end:
                    continue
            start = int64(words[2 * number])
            size = int64(words[2 * number + 1]) - start
            key = advanced(block, 24 * (number % WORDS_IN_BLOCK))
            number += 1
            if size < 0:
                out[at] = ~size
                at += 1
                continue
            slot = (
                _find_slot(text, start, size, key, cache, mask, overflow) if size <= _LONGEST_CACHED else -1
            )
            if slot >= 0 and cache[slot + 1]:
                count = cache[slot + 3] >> 32 & 255
                if cache[slot + 3] < 0:
                    for offset in range(0, 4 * count, 32):
                        for part in range(offset, offset + 32, 8):
                            store64(out, 4 * at + part, load64(overflow, 4 * cache[slot + 2] + part))
                else:
                    store64(out, 4 * at, cache[slot + 2])
                    store64(out, 4 * at + 8, cache[slot + 3])
                margin = (cache[slot + 3] >> 40 & 0x7FFFFF) * _MARGIN_UNIT
            else:
                if size >= room and kind != WORDPIECE:
                    return -size
                end, margin = at, 0.0
                if kind == WORDPIECE:
                    end = longest_pieces(text, start, size, settings, trie, out, at)
                elif kind != UNIGRAM:
                    end = merge_pairs(
                        text,
                        start,
                        size,
                        settings,
                        symbols,
                        byte_ids,
                        trie,
                        pairs,
                        work,
                        room,
                        keys,
                        tree,
                        out,
                        at,
                    )
                elif slot >= 0:
                    end, _, margin = best_path(
                        text, start, size, 0.0, settings, scores, byte_ids, trie, work, room, totals, out, at
                    )
                count = end - at
                if slot >= 0:
                    _remember(
                        text,
                        start,
                        size,
                        key,
                        advanced(out, 4 * at),
                        count,
                        margin,
                        cache,
                        mask,
                        overflow,
                        usage,
                    )

            if kind != UNIGRAM:
                at += count
            elif _path_holds(margin, total, size, scores, rounding):
                for place in range(at, at + count):
                    total = rounded(total + scores[FIRST_PIECE_SCORE + out[place]], rounding)
                at += count
            else:
                at, total, margin = best_path(
                    text, start, size, total, settings, scores, byte_ids, trie, work, room, totals, out, at
                )
        made[group + 1] = at
    return at
