"""BPE, Unigram and WordPiece, for one word at a time.

`work` has room for `room` bytes of a word in each of four columns: by where it starts in the word, each
symbol has its id, where the next starts, where the one before starts, and a column for the model's use.
"""

from numba import float32, float64, int64

from indexed.text.kernels import (
    BYTE_BPE,
    CONTINUATION,
    DOUBLE,
    FALLS_BACK_TO_BYTES,
    FIRST_PIECE_SCORE,
    FIRST_UNKNOWN_SYMBOL,
    FUSES_UNKNOWNS,
    KIND,
    LONGEST_WORD,
    MIXED,
    PAIR_MASK,
    RESET_THRESHOLD,
    ROUNDING,
    SYMBOL_BITS,
    TAKES_WHOLE_WORDS,
    TRIE_MASK,
    UNKNOWN_ID,
    UNKNOWN_SCORE,
)
from indexed.text.kernels.primitives import (
    NO_MERGE,
    Bytes,
    Floats,
    Int32s,
    Int64s,
    called,
    character_at,
    find_merge,
    inlined,
    least_of_16,
    longest_match,
    prefetch_merge,
    trie_step,
)

# Below this size a rank and a place fit one int32, and a vectorized search for the least beats a tree.
_SHORT_WORD = 256
_FAR = 1e300


@inlined
def _write_ids(
    text: Bytes,
    start: int,
    first: int,
    size: int,
    work: Int32s,
    room: int,
    settings: Int64s,
    byte_ids: Int32s,
    out: Int32s,
    at: int,
) -> tuple[int, bool]:
    """Turn the symbols into ids. Returns where those end, and whether all symbols were known."""
    is_known, follows_unknown = True, False
    while first < size:
        symbol, following = int64(work[first]), int64(work[room + first])
        is_unknown = symbol >= settings[FIRST_UNKNOWN_SYMBOL]
        if not is_unknown:
            out[at] = symbol
            at += 1
        elif settings[FALLS_BACK_TO_BYTES]:
            for place in range(first, following):
                out[at] = byte_ids[text[start + place]]
                at += 1
        elif not (follows_unknown and settings[FUSES_UNKNOWNS]):
            out[at] = settings[UNKNOWN_ID]
            at += 1
        is_known, follows_unknown, first = is_known and not is_unknown, is_unknown, following
    return at, is_known


@inlined
def _set_rank(place: int, rank: int, leaves: int, keys: Int32s, tree: Int64s) -> None:
    """A short word has its ranks in `keys`, and no `leaves`. A long one has them in a tournament tree."""
    if not leaves:
        keys[place] = rank << 8 | place
        return
    node = leaves + place
    tree[node] = rank << 32 | place
    while node > 1:
        node >>= 1
        tree[node] = min(tree[2 * node], tree[2 * node + 1])


@inlined
def _first_merge(size: int, leaves: int, keys: Int32s, tree: Int64s) -> int:
    """Where the pair of the lowest rank starts, the leftmost of equals. -1 if nothing can merge."""
    if leaves:
        return -1 if tree[1] >> 32 == NO_MERGE else tree[1] & 0xFFFFFFFF
    least, place = least_of_16(keys, 0), 16
    while place < size:
        least, place = min(least, least_of_16(keys, place)), place + 16
    return -1 if least >> 8 == NO_MERGE else least & 255


@inlined
def _rank_pair(
    left: int,
    right: int,
    leaves: int,
    work: Int32s,
    room: int,
    pairs: Int64s,
    mask: int,
    keys: Int32s,
    tree: Int64s,
) -> None:
    rank, work[3 * room + left] = find_merge(pairs, mask, int64(work[left]), int64(work[right]))
    _set_rank(left, rank, leaves, keys, tree)


@inlined
def whole_word(text: Bytes, start: int, size: int, settings: Int64s, trie: Int64s) -> int:
    """The id of a word that BPE takes whole although its merges would not give it, or else -1."""
    if not settings[TAKES_WHOLE_WORDS]:
        return -1
    whole, end = longest_match(trie, settings[TRIE_MASK], 0, text, start, start + size)
    return whole if end == start + size else -1


@called
def begin_merging(
    text: Bytes,
    start: int,
    size: int,
    settings: Int64s,
    symbols: Int32s,
    pairs: Int64s,
    work: Int32s,
    room: int,
    keys: Int32s,
    tree: Int64s,
) -> int:
    """Lay out a word's first symbols and their ranks. Returns how many leaves its tree has.

    `symbols` has the symbol of each byte or character, or -1 for one that is left out.
    """
    leaves = 0 if size < _SHORT_WORD else size + 1
    for node in range(2 * leaves):
        tree[node] = NO_MERGE << 32
    if not leaves:
        for place in range(0, size, 16):
            for offset in range(16):
                keys[place + offset] = NO_MERGE << 8
    # The symbols form a ring with one at `size` that merges with nothing, so no end needs a branch.
    mask, reads_bytes, last, place = settings[PAIR_MASK], settings[KIND] == BYTE_BPE, size, 0
    work[size] = (1 << SYMBOL_BITS) - 1
    while place < size:
        code, width = int64(text[start + place]), 1
        if not reads_bytes:
            code, width = character_at(text, start + place)
        if symbols[code] >= 0:
            work[place], work[room + last], work[2 * room + place] = symbols[code], place, last
            _rank_pair(last, place, leaves, work, room, pairs, mask, keys, tree)
            last = place
        place += width
    work[room + last] = size
    return leaves


@inlined
def merge_once(
    left: int,
    size: int,
    leaves: int,
    pairs: Int64s,
    mask: int,
    work: Int32s,
    room: int,
    keys: Int32s,
    tree: Int64s,
) -> int:
    """Make the next merge, and return where its symbol starts, or -1 at the end. `left` is the last result.

    The new symbol's pairs are only asked for here, and ranked in the next call. A caller that takes
    several words in turn thus waits for their memory all at once.
    """
    if left >= 0:
        _rank_pair(left, int64(work[room + left]), leaves, work, room, pairs, mask, keys, tree)
        _rank_pair(int64(work[2 * room + left]), left, leaves, work, room, pairs, mask, keys, tree)
    left = _first_merge(size, leaves, keys, tree)
    if left >= 0:
        right, merged = int64(work[room + left]), int64(work[3 * room + left])
        following, before = int64(work[room + right]), int64(work[2 * room + left])
        work[left], work[room + left], work[2 * room + following] = merged, following, left
        _set_rank(right, NO_MERGE, leaves, keys, tree)
        prefetch_merge(pairs, mask, merged, int64(work[following]))
        prefetch_merge(pairs, mask, int64(work[before]), merged)
    return left


@inlined
def end_merging(
    text: Bytes,
    start: int,
    size: int,
    settings: Int64s,
    byte_ids: Int32s,
    work: Int32s,
    room: int,
    out: Int32s,
    at: int,
) -> int:
    return _write_ids(text, start, int64(work[room + size]), size, work, room, settings, byte_ids, out, at)[0]


@called
def merge_pairs(
    text: Bytes,
    start: int,
    size: int,
    settings: Int64s,
    symbols: Int32s,
    byte_ids: Int32s,
    trie: Int64s,
    pairs: Int64s,
    work: Int32s,
    room: int,
    keys: Int32s,
    tree: Int64s,
    out: Int32s,
    at: int,
) -> int:
    """BPE, for one word of any size."""
    whole = whole_word(text, start, size, settings, trie)
    if whole >= 0:
        out[at] = whole
        return at + 1
    leaves = begin_merging(text, start, size, settings, symbols, pairs, work, room, keys, tree)
    left = merge_once(-1, size, leaves, pairs, settings[PAIR_MASK], work, room, keys, tree)
    while left >= 0:
        left = merge_once(left, size, leaves, pairs, settings[PAIR_MASK], work, room, keys, tree)
    return end_merging(text, start, size, settings, byte_ids, work, room, out, at)


@inlined
def rounded(total: float, rounding: int) -> float:
    return total if rounding == DOUBLE else float64(float32(total))


@inlined
def _offer(
    end: int, place: int, symbol: int, total: float, rounding: int, work: Int32s, room: int, totals: Floats
) -> None:
    """Consider a path to `end`. `totals` has the best so far and the runner-up. The earlier wins a tie."""
    if total > totals[2 * end]:
        totals[2 * end + 1] = totals[2 * end]
        totals[2 * end] = rounded(total, rounding)
        work[2 * room + end], work[3 * room + end] = place, symbol
    else:
        totals[2 * end + 1] = max(totals[2 * end + 1], total)


@called
def best_path(
    text: Bytes,
    start: int,
    size: int,
    total: float,
    settings: Int64s,
    scores: Floats,
    byte_ids: Int32s,
    trie: Int64s,
    work: Int32s,
    room: int,
    totals: Floats,
    out: Int32s,
    at: int,
) -> tuple[int, float, float]:
    """Unigram, going on from the `total` score of the text before, with the reference's own rounding.

    Returns where the ids end, the new total, and the least margin by which a step of the path won. That
    is 0 if the path has unknown characters, whose scores the ids do not tell.
    """
    rounding, mask = settings[ROUNDING], settings[TRIE_MASK]
    for place in range(2 * size + 2):
        totals[place] = -_FAR
    totals[0] = total
    place = reached = 0
    while place < size:
        total = totals[2 * place]
        if abs(total) > scores[RESET_THRESHOLD]:
            for ahead in range(place, reached + 1):
                if totals[2 * ahead] > -_FAR:
                    totals[2 * ahead] = rounded(totals[2 * ahead] - total, rounding)
            total = 0.0
        width = character_at(text, start + place)[1]
        node, is_known = 0, False
        for end in range(place + 1, size + 1):
            node, piece = trie_step(trie, mask, node, text[start + end - 1])
            if node == 0:
                break
            if piece >= 0:
                offered = total + scores[FIRST_PIECE_SCORE + piece]
                offered = offered if rounding == MIXED else rounded(offered, rounding)
                _offer(end, place, piece, offered, rounding, work, room, totals)
                is_known, reached = is_known or end == place + width, max(reached, end)
        if not is_known:
            offered = rounded(total + scores[UNKNOWN_SCORE], rounding)
            _offer(
                place + width, place, settings[FIRST_UNKNOWN_SYMBOL], offered, rounding, work, room, totals
            )
        place += width
        reached = max(reached, place)
    end, margin = size, _FAR
    while end > 0:
        place = int64(work[2 * room + end])
        work[place], work[room + place] = work[3 * room + end], end
        margin = min(margin, totals[2 * end] - totals[2 * end + 1])
        end = place
    at, is_known = _write_ids(text, start, 0, size, work, room, settings, byte_ids, out, at)
    return at, totals[2 * size], margin if is_known else 0.0


@called
def longest_pieces(
    text: Bytes, start: int, size: int, settings: Int64s, trie: Int64s, out: Int32s, at: int
) -> int:
    """WordPiece. A word that is too long, or cannot be spelled, is one unknown token."""
    characters = 0
    for place in range(start, start + size):
        characters += int64(int64(text[place]) & 0xC0 != 0x80)
    end, place, node = at, start, 0
    while place < start + size and characters <= settings[LONGEST_WORD]:
        piece, place = longest_match(trie, settings[TRIE_MASK], node, text, place, start + size)
        if piece < 0:
            break
        out[end] = piece
        end, node = end + 1, settings[CONTINUATION]
    if place == start + size:
        return end
    out[at] = settings[UNKNOWN_ID]
    return at + 1
