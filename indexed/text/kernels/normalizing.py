"""Kernels that rewrite the text of spans into a new buffer."""

from numba import int64

from indexed.text.kernels import ALWAYS, IF_ABSENT, NEVER, TOO_SMALL
from indexed.text.kernels.primitives import (
    Bytes,
    Int32s,
    Int64s,
    byte_pair,
    character_at,
    copy_bytes,
    inlined,
    load64,
    longest_match,
    previous_character,
    put_span,
    store64,
)

_SPACE = 32
_HIGH_BITS = -0x7F7F7F7F7F7F7F80
_SPACE_SYMBOL = 0x8196E2  # U+2581, as three bytes of UTF-8.


def find_stretches(
    text: Bytes, spans: Int32s, count: int, out: Int32s, made: Int64s, mapping: Int32s, skips_ascii: int
) -> int:
    """The runs of characters that `mapping` marks with -1, each with one neighbour on both sides."""
    done = 0
    for number in range(count):
        start, stop = int64(spans[2 * number]), int64(spans[2 * number + 1])
        at = start
        while at < stop:
            if skips_ascii and load64(text, at) & _HIGH_BITS == 0:
                at += 8
                continue
            code, size = character_at(text, at)
            if mapping[code] < 0:
                first = previous_character(text, at) if at > start else at
                last = at + size + character_at(text, at + size)[1] if at + size < stop else stop
                if done > made[number] and out[2 * done - 1] > first:
                    out[2 * done - 1] = last
                else:
                    done = put_span(out, done, first, last)
            at += size
        made[number + 1] = done
    return done


@inlined
def _starts_with(text: Bytes, start: int, stop: int, prefix: Bytes, size: int) -> bool:
    differences = int64(stop - start < size)
    for offset in range(min(size, stop - start)):
        differences |= int64(text[start + offset] != prefix[offset])
    return differences == 0


def rewrite(
    text: Bytes,
    spans: Int32s,
    count: int,
    out: Int32s,
    made: Int64s,
    target: Bytes,
    capacity: int,
    ascii_mapping: Int64s,
    mapping: Int32s,
    spellings: Bytes,
    holes: Int32s,
    holes_made: Int64s,
    fillings: Bytes,
    filling_spans: Int32s,
    prefix: Bytes,
    prefix_size: int,
    prefix_rule: int,
    starts_text: Bytes,
) -> int:
    """Map each character, put each hole's filling in its place, and add the prefix. Returns the size.

    An entry of `ascii_mapping` is up to 7 bytes and then their number. One of `mapping` is 0 to keep the
    character, or else a place in `spellings` and, in the low byte, a size.
    """
    done = size = 0
    for number in range(count):
        at, stop = int64(spans[2 * number]), int64(spans[2 * number + 1])
        if stop < 0:
            done = put_span(out, done, at, stop)
            made[number + 1] = done
            continue
        size += prefix_size
        first = size
        for hole in range(holes_made[number], holes_made[number + 1] + 1):
            is_hole = hole < holes_made[number + 1]
            end = int64(holes[2 * hole]) if is_hole else stop
            while at < end:
                if size + 256 > capacity:
                    return TOO_SMALL
                code, width = character_at(text, at)
                if code < 128:
                    store64(target, size, ascii_mapping[code])
                    size += ascii_mapping[code] >> 56
                elif mapping[code] > 0:
                    place = int64(mapping[code]) >> 8
                    size = copy_bytes(spellings, place, place + (mapping[code] & 255), target, size)
                else:
                    store64(target, size, load64(text, at))
                    size += width
                at += width
            if is_hole:
                low, high = int64(filling_spans[2 * hole]), int64(filling_spans[2 * hole + 1])
                if size + high - low > capacity:
                    return TOO_SMALL
                size, at = copy_bytes(fillings, low, high, target, size), int64(holes[2 * hole + 1])
        if size > first:
            may_prefix = prefix_rule == IF_ABSENT or (prefix_rule != NEVER and starts_text[number] != 0)
            if prefix_rule == ALWAYS or (
                may_prefix and not _starts_with(target, first, size, prefix, prefix_size)
            ):
                first -= prefix_size
                copy_bytes(prefix, 0, prefix_size, target, first)
            done = put_span(out, done, first, size)
        made[number + 1] = done
    return size


@inlined
def _longest_rule(rules: Int32s, units: int, text: Bytes, start: int, stop: int) -> tuple[int, int]:
    """Search a model's normalization rules, which are a double-array trie in darts-clone's layout."""
    value, end = -1, start
    node, unit = 0, int64(rules[0]) & 0xFFFFFFFF
    for at in range(start, stop):
        node ^= (unit >> 10) << ((unit & 512) >> 6) ^ int64(text[at])
        if node >= units:
            break
        unit = int64(rules[node]) & 0xFFFFFFFF
        if unit & 0x800000FF != int64(text[at]):
            break
        leaf = node ^ (unit >> 10) << ((unit & 512) >> 6)
        if unit & 256 and leaf < units:
            value, end = int64(rules[leaf]) & 0x7FFFFFFF, at + 1
    return value, end


def normalize_as_sentencepiece(
    text: Bytes,
    spans: Int32s,
    count: int,
    out: Int32s,
    made: Int64s,
    target: Bytes,
    capacity: int,
    shortcuts: Bytes,
    rules: Int32s,
    units: int,
    spellings: Bytes,
    spellings_size: int,
    protected: Int64s,
    protected_mask: int,
    adds_prefix: int,
    adds_suffix: int,
    squeezes: int,
    escapes: int,
) -> int:
    """SentencePiece's normalizer, except that U+2581 is written as a space, which keeps words short.

    `shortcuts` gives the result for an ASCII byte, by that byte and the next, where it is one byte.
    `protected` holds the user-defined symbols, which no rule may change.
    """
    done = size = 0
    for number in range(count):
        at, stop = int64(spans[2 * number]), int64(spans[2 * number + 1])
        if stop < 0:
            done = put_span(out, done, at, stop)
            made[number + 1] = done
            continue
        first, after_space, is_blank = size, squeezes, squeezes
        target[size] = _SPACE
        size += adds_prefix
        while at < stop:
            if size + 16 > capacity:
                return TOO_SMALL
            byte = int64(shortcuts[byte_pair(text, at)])
            if byte:
                is_space = int64(byte == _SPACE)
                target[size] = byte
                size += 1 - (is_space & after_space)
                after_space, is_blank = is_space & squeezes, is_space & is_blank
                at += 1
                continue
            source, low = text, at
            value, end = longest_match(protected, protected_mask, 0, text, at, stop)
            high = end
            if value < 0:
                value, end = _longest_rule(rules, units, text, at, stop)
                if 0 <= value < spellings_size:
                    source, low, high = spellings, value, value
                    while spellings[high]:
                        high += 1
                else:
                    high = end = at + character_at(text, at)[1]
            at = end
            is_blank &= int64(high - low == 1 and source[low] == _SPACE)
            while after_space and low < high and source[low] == _SPACE:
                low += 1
            if low < high:
                after_space = squeezes & int64(source[high - 1] == _SPACE)
            if size + high - low + 16 > capacity:
                return TOO_SMALL
            while low < high:
                is_symbol = escapes and load64(source, low) & 0xFFFFFF == _SPACE_SYMBOL
                target[size] = _SPACE if is_symbol else source[low]
                size += 1
                low += 3 if is_symbol else 1
        while squeezes and size > first and target[size - 1] == _SPACE:
            size -= 1
        if adds_suffix and not is_blank:
            target[size] = _SPACE
            size += 1
        if size > first:
            done = put_span(out, done, first, size)
        made[number + 1] = done
    return size
