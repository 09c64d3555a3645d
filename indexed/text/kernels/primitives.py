"""What the kernels share: raw memory, UTF-8, and the hash tables that hold a vocabulary.

All integers are int64, since numba turns a mix of signed and unsigned ones into floats. It also assumes
that no sum or product overflows, so hashes use `scrambled` and exclusive or.
"""

from typing import Annotated, Any

import numba
from llvmlite import ir
from numba import int64
from numba.extending import intrinsic

from indexed.text.kernels import PAIR_HASH_BITS, RANK_BITS, SYMBOL_BITS, TOO_SMALL

Bytes = Annotated[Any, "uint8"]
Int32s = Annotated[Any, "int32"]
Int64s = Annotated[Any, "int64"]
Floats = Annotated[Any, "float64"]

inlined = numba.njit(error_model="numpy", forceinline=True)
called = numba.njit(error_model="numpy")

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_ADDRESS = _I8.as_pointer()
_MULTIPLIER = 0x2545F4914F6CDD1D
NO_MERGE = (1 << RANK_BITS) - 1
_MOST_EVICTIONS = 1000


def _address(builder: Any, pointer: Any, offset: Any) -> Any:
    return builder.gep(builder.bitcast(pointer, _ADDRESS), [offset])


def _function(builder: Any, name: str, result: Any, *parameters: Any) -> Any:
    known = builder.module.globals.get(name)
    return known or ir.Function(builder.module, ir.FunctionType(result, parameters), name)


@intrinsic
def load64(context: Any, pointer: Any, offset: Any) -> Any:
    """Eight bytes from any byte offset."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.bitcast(_address(builder, *values), _I64.as_pointer()), align=1)

    return int64(pointer, int64), emit


@intrinsic
def store64(context: Any, pointer: Any, offset: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], builder.bitcast(_address(builder, *values[:2]), _I64.as_pointer()), align=1)
        return values[2]

    return int64(pointer, int64, int64), emit


@intrinsic
def advanced(context: Any, pointer: Any, offset: Any) -> Any:
    """The pointer, that many bytes further on."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(_address(builder, *values), values[0].type)

    return pointer(pointer, int64), emit


@intrinsic
def lowest_bit(context: Any, bits: Any) -> Any:
    """The place of the lowest bit that is set. There must be one."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], ir.IntType(1)(1))

    return int64(int64), emit


@intrinsic
def scrambled(context: Any, key: Any) -> Any:
    """The key times a large odd number, wrapped around. numba's own product must never overflow."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.mul(values[0], _I64(_MULTIPLIER))

    return int64(int64), emit


@intrinsic
def least_of_16(context: Any, numbers: Any, start: Any) -> Any:
    """The least of 16 int32, in a few vector instructions."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = ir.VectorType(_I32, 16)
        loaded = builder.load(
            builder.bitcast(builder.gep(values[0], [values[1]]), vector.as_pointer()), align=4
        )
        least = builder.call(_function(builder, "llvm.vector.reduce.smin.v16i32", _I32, vector), [loaded])
        return builder.sext(least, _I64)

    return int64(numbers, int64), emit


@intrinsic
def prefetch(context: Any, pointer: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function = _function(builder, "llvm.prefetch.p0", ir.VoidType(), _ADDRESS, _I32, _I32, _I32)
        builder.call(function, [_address(builder, *values), _I32(0), _I32(3), _I32(1)])
        return values[1]

    return int64(pointer, int64), emit


@intrinsic
def find_byte(context: Any, text: Any, start: Any, stop: Any, byte: Any) -> Any:
    """Where `byte` first stands in text[start:stop], or `stop`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        text, start, stop, byte = values
        memchr = _function(builder, "memchr", _ADDRESS, _ADDRESS, _I32, _I64)
        arguments = [_address(builder, text, start), builder.trunc(byte, _I32), builder.sub(stop, start)]
        found = builder.ptrtoint(builder.call(memchr, arguments), _I64)
        offset = builder.sub(found, builder.ptrtoint(text, _I64))
        return builder.select(builder.icmp_unsigned("==", found, _I64(0)), stop, offset)

    return int64(text, int64, int64, int64), emit


@inlined
def byte_pair(text: Bytes, at: int) -> int:
    return int64(text[at]) | int64(text[at + 1]) << 8


@inlined
def character_at(text: Bytes, at: int) -> tuple[int, int]:
    """The code point, and its size in bytes."""
    lead = int64(text[at])
    if lead < 0x80:
        return lead, 1
    second = int64(text[at + 1]) & 63
    if lead < 0xE0:
        return (lead & 31) << 6 | second, 2
    third = int64(text[at + 2]) & 63
    if lead < 0xF0:
        return (lead & 15) << 12 | second << 6 | third, 3
    return (lead & 7) << 18 | second << 12 | third << 6 | int64(text[at + 3]) & 63, 4


@inlined
def previous_character(text: Bytes, at: int) -> int:
    """Where the character starts that ends at `at`."""
    at -= 1
    while int64(text[at]) & 0xC0 == 0x80:
        at -= 1
    return at


@inlined
def copy_bytes(source: Bytes, start: int, stop: int, target: Bytes, at: int) -> int:
    for offset in range(stop - start):
        target[at + offset] = source[start + offset]
    return at + stop - start


@inlined
def put_span(spans: Int32s, count: int, start: int, stop: int) -> int:
    spans[2 * count], spans[2 * count + 1] = start, stop
    return count + 1


@inlined
def slot_of(key: int, mask: int) -> int:
    return (scrambled(key) >> 36) & mask


@inlined
def character_pair_slot(first: int, second: int) -> int:
    """A place after the 128 x 128 that pairs of ASCII characters have."""
    return 128 * 128 + slot_of(first << 21 | second, (1 << PAIR_HASH_BITS) - 1)


# A trie is a hash table of its edges. An edge's slot, plus 1, is the node that it leads to. The root is 0.
# The upper half of an entry is the edge, and the lower half the value of the string that ends there, plus 1.


@inlined
def _edge_slot(trie: Int64s, mask: int, node: int, byte: int) -> int:
    edge = (node << 8 | byte) + 1
    slot = slot_of(edge, mask)
    while trie[slot] != 0 and trie[slot] >> 32 != edge:
        slot = (slot + 1) & mask
    return slot


@inlined
def trie_step(trie: Int64s, mask: int, node: int, byte: int) -> tuple[int, int]:
    """The next node and its value. The node is 0 if there is none, and the value -1."""
    slot = _edge_slot(trie, mask, node, int64(byte))
    if trie[slot] == 0:
        return 0, -1
    return slot + 1, (trie[slot] & 0xFFFFFFFF) - 1


@inlined
def longest_match(trie: Int64s, mask: int, node: int, text: Bytes, start: int, stop: int) -> tuple[int, int]:
    """The value of the longest string at `start`, and where it ends. The value is -1 if there is none."""
    best, end = -1, start
    for at in range(start, stop):
        node, value = trie_step(trie, mask, node, text[at])
        if node == 0:
            break
        if value >= 0:
            best, end = value, at + 1
    return best, end


def fill_trie(trie: Int64s, mask: int, text: Bytes, offsets: Int64s, values: Int64s, count: int) -> int:
    """Add strings to a trie, and return the node of the last. A value of -1 adds only the path."""
    used = node = 0
    for number in range(count):
        node = 0
        for at in range(offsets[number], offsets[number + 1]):
            slot = _edge_slot(trie, mask, node, int64(text[at]))
            if trie[slot] == 0:
                trie[slot] = ((node << 8 | int64(text[at])) + 1) << 32
                used += 1
                if 2 * used > mask:
                    return TOO_SMALL
            node = slot + 1
        if node and values[number] >= 0:
            trie[node - 1] = trie[node - 1] >> 32 << 32 | values[number] + 1
    return node


# The merges are a cuckoo hash table, so that a lookup has no branch to mispredict. An entry is two int64:
# the two symbols followed by their merge's rank, or -1 in a free slot, and then the merged symbol.


@inlined
def _pair_slots(key: int, mask: int) -> tuple[int, int]:
    mixed = scrambled(key)
    return 2 * (mixed >> 36 & mask), 2 * slot_of(mixed ^ mixed >> 29, mask)


@inlined
def find_merge(pairs: Int64s, mask: int, left: int, right: int) -> tuple[int, int]:
    """The rank, which is `NO_MERGE` if there is none, and the merged symbol."""
    key = left << SYMBOL_BITS | right
    one, other = _pair_slots(key, mask)
    # All ones where the slot holds another pair.
    misses_one = -int64(pairs[one] >> RANK_BITS != key)
    misses_other = -int64(pairs[other] >> RANK_BITS != key)
    rank = (pairs[one] | misses_one) & (pairs[other] | misses_other) & NO_MERGE
    return rank, (pairs[one + 1] | misses_one) & (pairs[other + 1] | misses_other)


@inlined
def prefetch_merge(pairs: Int64s, mask: int, left: int, right: int) -> None:
    one, other = _pair_slots(left << SYMBOL_BITS | right, mask)
    prefetch(pairs, 8 * one)
    prefetch(pairs, 8 * other)


def fill_pairs(pairs: Int64s, mask: int, merges: Int64s, count: int) -> int:
    """`merges` has rows of left, right, rank and result. A later row replaces an earlier one."""
    for row in range(0, 4 * count, 4):
        key = merges[row] << SYMBOL_BITS | merges[row + 1]
        entry, merged = key << RANK_BITS | merges[row + 2], merges[row + 3]
        slot, other = _pair_slots(key, mask)
        slot = other if pairs[other] >> RANK_BITS == key else slot
        if pairs[slot] >> RANK_BITS == key:
            pairs[slot] = -1
        for _ in range(_MOST_EVICTIONS):
            entry, pairs[slot] = pairs[slot], entry
            merged, pairs[slot + 1] = pairs[slot + 1], merged
            if entry < 0:
                break
            one, other = _pair_slots(entry >> RANK_BITS, mask)
            slot = other if slot == one else one
        if entry >= 0:
            return TOO_SMALL
    return count


def fill_joined(joined: Bytes, characters: Int32s, count: int) -> int:
    """Mark the pairs of neighbours among `characters`, in which -1 separates the pieces."""
    for at in range(count - 1):
        first, second = int64(characters[at]), int64(characters[at + 1])
        if first >= 0 and second >= 0:
            joined[first << 7 | second if first | second < 128 else character_pair_slot(first, second)] = 1
    return count
