"""PREFIX.manifest: how a dataset was made, and its checksums. Everything works without it."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple, TypeVar

import msgspec
import xxhash

from indexed.errors import FormatError, IndexedWarning
from indexed.format.index import Index
from indexed.format.paths import manifest_path
from indexed.storage.atomic import StrPath
from indexed.storage.places import is_file, read_bytes
from indexed.tokenizer_identity import TokenizerIdentity
from indexed.version import __version__

VERSION = 1
# The options that a bad record's message suggests. They change nothing where no record was bad.
REMEDIES = {"on_error", "max_record_bytes"}
_CHECKSUM_BLOCK_BYTES = 1 << 22

T = TypeVar("T")


class Input(msgspec.Struct, frozen=True):
    path: str
    format: str
    size: int | None
    version: str | None
    # A shard's part of the file, in stored bytes. Lines then count from that part's start.
    share: tuple[int, int] | None = None
    documents: int = 0
    skipped: int = 0
    lines: int = 0


class Totals(msgspec.Struct):
    documents: int = 0
    sequences: int = 0
    tokens: int = 0
    empty_documents: int = 0
    skipped: int = 0
    texts_with_special_tokens: int = 0
    dropped_bytes: int = 0


class Manifest(msgspec.Struct, kw_only=True):
    """The part of a manifest whose size does not grow with the text."""

    version: int = VERSION
    written_by: str = f"indexed {__version__}"
    dtype: str
    tokenizer: TokenizerIdentity
    engine: dict[str, Any]
    options: dict[str, Any]
    totals: Totals
    inputs: list[Input]


class Block(NamedTuple):
    """A stretch of a file. Each starts where the one before ends."""

    size: int
    xxh3: str

    @classmethod
    def of(cls, data: bytes | memoryview) -> "Block":
        return cls(memoryview(data).nbytes, xxhash.xxh3_64_hexdigest(data))


class Skipped(NamedTuple):
    input: int
    line: int
    cause: str


class LineMark(NamedTuple):
    """A document and its line in its input. Up to the next mark, each document is one line further.

    Without `exact`, they are at least that far: the lines were too irregular to list.
    """

    document: int
    line: int
    exact: bool


class Tables(NamedTuple):
    """The long lists of a manifest. They are written a row at a time."""

    skipped: Iterable[Skipped]
    line_marks: Iterable[LineMark]
    bin_blocks: Iterable[Block]
    idx_blocks: Iterable[Block]


class _StoredTables(msgspec.Struct):
    skipped: list[Skipped]
    line_marks: list[LineMark]
    bin_blocks: list[Block]
    idx_blocks: list[Block]


class _Versioned(msgspec.Struct):
    version: int


def file_blocks(path: StrPath) -> Iterator[Block]:
    with open(path, "rb") as file:
        while data := file.read(_CHECKSUM_BLOCK_BYTES):
            yield Block.of(data)


def write_manifest(file: BinaryIO, manifest: Manifest, tables: Tables) -> None:
    file.write(msgspec.json.format(msgspec.json.encode(manifest)).removesuffix(b"\n}"))
    for name, rows in tables._asdict().items():
        file.write(f',\n  "{name}": ['.encode())
        for number, row in enumerate(rows):
            file.write((b",\n    " if number else b"\n    ") + msgspec.json.encode(row))
        file.write(b"\n  ]")
    file.write(b"\n}\n")


def _decode(path: StrPath, part: type[T]) -> T:
    data = read_bytes(path)
    try:
        if (version := msgspec.json.decode(data, type=_Versioned).version) > VERSION:
            raise FormatError(f"{path} has version {version}, which needs a newer release of indexed")
        return msgspec.json.decode(data, type=part)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise FormatError(f"{path} is damaged ({error}); the dataset opens without it") from None


def read_manifest(prefix: StrPath) -> Manifest | None:
    path = manifest_path(prefix)
    return _decode(path, Manifest) if is_file(path) else None


def manifest_of(index: Index) -> Manifest | None:
    """The dataset's manifest, unless another tool has since rewritten the dataset and left it stale."""
    manifest = read_manifest(index.prefix)
    if manifest is None:
        return None
    totals = manifest.totals
    found = (index.token_type.name, index.document_count, len(index), index.token_count)
    if found == (manifest.dtype, totals.documents, totals.sequences, totals.tokens):
        return manifest
    message = f"{manifest_path(index.prefix)} describes another dataset, and is ignored"
    warnings.warn(message, IndexedWarning, stacklevel=2)
    return None


def read_tables(prefix: StrPath) -> Tables:
    return Tables(*msgspec.structs.astuple(_decode(manifest_path(prefix), _StoredTables)))
