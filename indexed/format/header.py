"""The layouts of an .idx. Parsing reads a few bytes, whatever the header claims."""

import struct
from dataclasses import dataclass

import numpy as np

from indexed.errors import FormatError
from indexed.storage.source import ByteSource

MAGIC = b"MMIDIDX\0\0"
TNT_MAGIC = b"TNTIDX\0\0"
# Magic, version, dtype code, sequences, document entries.
MEGATRON_HEADER = struct.Struct("<9sQBQQ")
# Magic, version, dtype code, bytes per element, sequences, dimensions, document entries.
TNT_HEADER = struct.Struct("<8s6Q")
OVERFLOW = "Some writers overflow 32 bits when they add up pointers"
ADVICE = "`indexed verify` names the damage, and `indexed repair` mends what it can"


@dataclass(frozen=True)
class Column:
    """Where an array lies in the .idx."""

    offset: int
    count: int
    dtype: np.dtype

    @property
    def end(self) -> int:
        return self.offset + self.count * self.dtype.itemsize

    def read(self, source: ByteSource, start: int, stop: int) -> np.ndarray:
        width = self.dtype.itemsize
        return source.read(self.offset + start * width, (stop - start) * width).view(self.dtype)

    def stored(self, source: ByteSource) -> int:
        """How many of the entries a file holds, which may be cut."""
        return min(self.count, max(source.size - self.offset, 0) // self.dtype.itemsize)

    def item(self, source: ByteSource, position: int) -> int:
        return int(self.read(source, position, position + 1)[0])


@dataclass(frozen=True)
class Header:
    """`dialect` is megatron, multimodal, fairseq, tnt or fairseq-tnt.

    The first three have the columns lengths, pointers, documents and modes; the others have
    shape_starts, starts, shapes and documents. A column that a dialect lacks is empty.
    """

    dialect: str
    dtype_code: int
    sequences: int
    columns: dict[str, Column]
    token_width: int | None = None

    @property
    def is_tnt(self) -> bool:
        return "starts" in self.columns

    @property
    def file_size(self) -> int:
        return max(column.end for column in self.columns.values())


def damage_error(source: ByteSource, cause: str, *, is_cut: bool = False) -> FormatError:
    return FormatError(f"{source.path} is {'cut short' if is_cut else 'damaged'}: {cause}. {ADVICE}")


def read_header(source: ByteSource) -> Header:
    """The layout that accounts for every byte of the file."""
    layouts = claimed_layouts(source)
    for header in layouts:
        if header.file_size == source.size and starts_at_zero(header, source):
            return header
    usual = layouts[0]
    if usual.file_size == source.size:
        raise damage_error(source, "its first sequence does not start at byte 0")
    raise damage_error(source, size_mismatch(usual, source), is_cut=source.size < usual.file_size)


def size_mismatch(header: Header, source: ByteSource) -> str:
    return (
        f"it has {source.size:,} bytes, but its {'TNTIDX' if header.is_tnt else 'MMIDIDX'} header, with "
        f"{header.sequences:,} sequences, calls for {header.file_size:,}"
    )


def claimed_layouts(source: ByteSource) -> list[Header]:
    """Each reading of the header, Megatron's first, unchecked against the file's size."""
    start = source.read(0, min(source.size, TNT_HEADER.size)).tobytes()
    padded = start.ljust(TNT_HEADER.size, b"\0")
    if start.startswith(MAGIC):
        _, version, code, count, entries = MEGATRON_HEADER.unpack_from(padded)
        layouts, shortest = _mapped_layouts(code, count, entries), MEGATRON_HEADER.size - 8
    elif start.startswith(TNT_MAGIC):
        _, version, *fields = TNT_HEADER.unpack(padded)
        layouts, shortest = _tnt_layouts(*fields), TNT_HEADER.size - 8
    else:
        raise FormatError(f"{source.path} is not a dataset index: {_describe(start)}")
    if source.size < shortest:
        raise damage_error(source, f"it ends inside its header, at byte {source.size}", is_cut=True)
    if version != 1:
        raise FormatError(f"{source.path} has format version {version}; only version 1 is known")
    return layouts


def _mapped_layouts(code: int, count: int, entries: int) -> list[Header]:
    def layout(dialect: str, offset: int, documents: int, modes: int) -> Header:
        columns = _lay_out(
            offset, lengths=(count, 4), pointers=(count, 8), documents=(documents, 8), modes=(modes, 1)
        )
        return Header(dialect, code, count, columns)

    size = MEGATRON_HEADER.size
    return [
        layout("megatron", size, entries, 0),
        layout("multimodal", size, entries, count),
        layout("fairseq", size - 8, 0, 0),
    ]


def _tnt_layouts(code: int, width: int, count: int, dimensions: int, entries: int) -> list[Header]:
    def layout(dialect: str, offset: int, documents: int) -> Header:
        edges = (count + 1, 8)
        columns = _lay_out(
            offset, shape_starts=edges, starts=edges, shapes=(dimensions, 8), documents=(documents, 8)
        )
        return Header(dialect, code, count, columns, width)

    return [layout("tnt", TNT_HEADER.size, entries), layout("fairseq-tnt", TNT_HEADER.size - 8, 0)]


def _lay_out(offset: int, **counts_and_widths: tuple[int, int]) -> dict[str, Column]:
    columns = {}
    for name, (count, width) in counts_and_widths.items():
        columns[name] = Column(offset, count, np.dtype(f"i{width}"))
        offset = columns[name].end
    return columns


def starts_at_zero(header: Header, source: ByteSource) -> bool:
    """Tells fairseq's shorter layouts from a Megatron file that was cut to the same size."""
    names = ["shape_starts", "starts"] if header.is_tnt else ["pointers"]
    columns = [header.columns[name] for name in names]
    return all(column.item(source, 0) == 0 for column in columns if column.stored(source))


def _describe(start: bytes) -> str:
    if not start:
        return "the file is empty"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; run `git lfs pull`"
    return f"it starts with {start[:16]!r}, not with MMIDIDX or TNTIDX"
