"""Byte-level BPE spells a printable byte as itself, and the others, in order, as U+0100 and up."""

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = dict(enumerate(sorted(set(range(256)) - set(_PRINTABLE)), 0x100))
ALPHABET = frozenset(map(chr, [*_PRINTABLE, *_BYTE_OF]))


def spelled_bytes(token: str) -> bytes:
    return token.translate(_BYTE_OF).encode("latin-1")
