"""Copies ordinary characters a block at a time, and checks that the others are UTF-8."""

from typing import Any

from llvmlite import ir
from numba import int64
from numba.extending import intrinsic

from indexed.text.inputs.kernels import BLOCK, UNUSUAL
from indexed.text.kernels.primitives import Bytes, inlined

QUOTE, BACKSLASH, SPACE, TAB, NEWLINE, RETURN = b'"\\ \t\n\r'


@intrinsic
def _copy_block(context: Any, data: Any, at: Any, out: Any, end: Any) -> Any:
    """Copy a whole block, and return how many ordinary bytes it starts with."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = ir.VectorType(ir.IntType(8), BLOCK)
        source, target = (
            builder.bitcast(builder.gep(pointer, [offset]), vector.as_pointer())
            for pointer, offset in (values[:2], values[2:])
        )
        block = builder.load(source, align=1)
        builder.store(block, target, align=1)
        # As signed numbers, the bytes beyond ASCII are below a space too.
        special = builder.icmp_signed("<", block, vector([SPACE] * BLOCK))
        for byte in (QUOTE, BACKSLASH):
            special = builder.or_(special, builder.icmp_signed("==", block, vector([byte] * BLOCK)))
        bits = builder.bitcast(special, ir.IntType(BLOCK))
        return builder.zext(builder.cttz(bits, ir.IntType(1)(0)), ir.IntType(64))

    return int64(data, int64, out, int64), emit


@inlined
def copy_ordinary(data: Bytes, at: int, size: int, out: Bytes, end: int) -> tuple[int, int]:
    """Copy up to a control character, quote, backslash or byte beyond ASCII. Returns both new places."""
    while at + BLOCK <= size:
        count = _copy_block(data, at, out, end)
        if count < BLOCK:
            return at + count, end + count
        at, end = at + BLOCK, end + BLOCK
    while SPACE <= data[at] < 0x80 and data[at] != QUOTE and data[at] != BACKSLASH:
        out[end] = data[at]
        at, end = at + 1, end + 1
    return at, end


@inlined
def _continues(byte: int) -> bool:
    return byte & 0xC0 == 0x80


@inlined
def copy_beyond_ascii(data: Bytes, at: int, out: Bytes, end: int) -> tuple[int, int]:
    """Copy up to the next ASCII character. The first place is `UNUSUAL` if the bytes are not UTF-8."""
    while data[at] >= 0x80:
        lead, second = data[at], data[at + 1]
        if lead < 0xC2 or not _continues(second):
            return UNUSUAL, end
        out[end], out[end + 1] = lead, second
        if lead < 0xE0:
            at, end = at + 2, end + 2
            continue
        is_overlong = (lead == 0xE0 and second < 0xA0) or (lead == 0xF0 and second < 0x90)
        is_surrogate = lead == 0xED and second >= 0xA0
        if is_overlong or is_surrogate or not _continues(data[at + 2]):
            return UNUSUAL, end
        out[end + 2] = data[at + 2]
        if lead < 0xF0:
            at, end = at + 3, end + 3
            continue
        if lead > 0xF4 or (lead == 0xF4 and second >= 0x90) or not _continues(data[at + 3]):
            return UNUSUAL, end
        out[end + 3] = data[at + 3]
        at, end = at + 4, end + 4
    return at, end


@inlined
def put_character(code: int, out: Bytes, end: int) -> int:
    if code < 0x80:
        out[end] = code
        return end + 1
    following = 1 if code < 0x800 else 2 if code < 0x10000 else 3
    out[end] = (0xFF80 >> following) & 0xFF | code >> 6 * following
    for number in range(1, following + 1):
        out[end + number] = 0x80 | code >> 6 * (following - number) & 63
    return end + following + 1


@inlined
def after_line_end(data: Bytes, at: int) -> int:
    if data[at] == RETURN:
        at += 1
    return at + 1 if data[at] == NEWLINE else UNUSUAL
