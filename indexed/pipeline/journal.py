"""An append-only file of a job's finished units. A torn or damaged end is simply not there."""

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import xxhash

from indexed.errors import FormatError
from indexed.pipeline.fingerprint import Fingerprint
from indexed.pipeline.report import UnitReport

_MAGIC = b"INDEXED JOURNAL 1\n"
_FRAME = struct.Struct("<QQ")  # A payload's size and checksum.


def _frames(path: Path) -> Iterator[bytes]:
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if (magic := file.read(len(_MAGIC))) != _MAGIC:
            if magic.startswith(_MAGIC[:-2]) and magic.endswith(b"\n"):
                raise FormatError(f"{path} needs a newer release of indexed")
            return
        while len(head := file.read(_FRAME.size)) == _FRAME.size:
            length, checksum = _FRAME.unpack(head)
            if length > size or xxhash.xxh3_64_intdigest(payload := file.read(length)) != checksum:
                return
            yield payload


def read_fingerprint(path: Path) -> Fingerprint | None:
    first = next(_frames(path), None) if path.exists() else None
    return None if first is None else msgspec.msgpack.decode(first, type=Fingerprint)


def read_reports(path: Path) -> Iterator[UnitReport]:
    frames = _frames(path)
    next(frames, None)
    return map(msgspec.msgpack.Decoder(UnitReport).decode, frames)


class JournalWriter:
    def __init__(self, file: BinaryIO, fingerprint: Fingerprint) -> None:
        self._file = file
        file.write(_MAGIC)
        self.append(fingerprint)

    def append(self, entry: Any) -> None:
        payload = msgspec.msgpack.encode(entry)
        self._file.write(_FRAME.pack(len(payload), xxhash.xxh3_64_intdigest(payload)) + payload)
        self._file.flush()
