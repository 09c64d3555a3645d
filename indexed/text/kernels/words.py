"""The loop that turns words into ids. Most words come from the cache, and the rest from the model."""

from numba import float32, float64, int64

from indexed.text.kernels import (
    BYTE_BPE,
    CHARACTER_BPE,
    DOUBLE,
    FIRST_PIECE_SCORE,
    KIND,
    LANE_ROOM,
    LANES,
    LARGEST_SCORE,
    PAIR_MASK,
    RESET_THRESHOLD,
    ROUNDING,
    SINGLE,
    UNIGRAM,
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
    store64,
)
from indexed.text.kernels.word_cache import (
    IDS_IN_SLOT,
    LONGEST_CACHED,
    copy_common_words,
    copy_ids,
    find_slot,
    margin_of,
    prepare_block,
    remember,
)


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
def _copy_scored_words(
    number: int,
    stop: int,
    block: Int64s,
    cache: Int64s,
    scores: Floats,
    rounding: int,
    total: float,
    out: Int32s,
    at: int,
) -> tuple[int, float, int]:
    """`copy_common_words` for Unigram, which adds up the scores and stops at a path that may not hold."""
    row = 3 * (number % WORDS_IN_BLOCK)
    while number < stop:
        slot = block[row + 2]
        summary = cache[slot + 3]
        if (cache[slot] ^ block[row]) | (cache[slot + 1] ^ block[row + 1]) | summary >> 63:
            break
        if not _path_holds(margin_of(summary), total, block[row + 1] >> 56, scores, rounding):
            break
        store64(out, 4 * at, cache[slot + 2])
        store64(out, 4 * at + 8, summary)
        count = summary >> 32 & 255
        if rounding == SINGLE:
            # Adding 0 changes nothing, and costs less than a branch on the number of ids.
            single = float32(total)
            for offset in range(IDS_IN_SLOT):
                is_id = int64(offset < count)
                single += float32(is_id * scores[is_id * (FIRST_PIECE_SCORE + out[at + offset])])
            total = float64(single)
        else:
            for place in range(at, at + count):
                total = rounded(total + scores[FIRST_PIECE_SCORE + out[place]], rounding)
        number, row, at = number + 1, row + 3, at + count
    return number, total, at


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
                not 0 < size <= LONGEST_CACHED
                or cache[find_slot(text, start, size, key, cache, mask, overflow) + 1]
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
                remember(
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
                found = prepare_block(text, words, number, prepared, cache, mask, overflow, block, doubts)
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
            end = min(stop, prepared)
            if kind == UNIGRAM:
                number, total, at = _copy_scored_words(
                    number, end, block, cache, scores, rounding, total, out, at
                )
            else:
                number, at = copy_common_words(number, end, block, cache, out, at)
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
            slot = find_slot(text, start, size, key, cache, mask, overflow) if size <= LONGEST_CACHED else -1
            if slot >= 0 and cache[slot + 1]:
                count, margin = copy_ids(slot, cache, overflow, out, at)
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
                    remember(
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
