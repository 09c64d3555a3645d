"""A faiss file, and beside it a record of the settings that made it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from indexed.errors import FormatError
from indexed.retro.blocks import open_hdf5, stored_key, write_hdf5
from indexed.retro.index_kinds import load_faiss, reason
from indexed.storage.atomic import atomic_write


class IndexFile:
    def __init__(self, path: Path) -> None:
        self.path, self._record = path, path.with_suffix(".record")

    @property
    def key(self) -> str | None:
        """None unless the file is there, and whole."""
        key = stored_key(self._record)
        return key if key and self.path.is_file() and self.path.stat().st_size == self.fact("size") else None

    def fact(self, name: str) -> Any:
        with open_hdf5(self._record) as file:
            return file[name][()]

    def moves_to(self, other: "IndexFile") -> dict[Path, Path]:
        return {self.path: other.path, self._record: other._record}

    def read(self) -> Any:
        try:
            return load_faiss().read_index(str(self.path))
        except RuntimeError as error:
            raise FormatError(
                f"{self.path} is damaged ({reason(error)}): delete it and build again"
            ) from None

    def write(self, index: Any, key: str, facts: Mapping[str, Any]) -> None:
        """Adds the fact "digest". Training is not repeatable across machines, so later steps key on that."""
        faiss, digest = load_faiss(), xxhash.xxh3_64()
        self._record.unlink(missing_ok=True)
        with atomic_write(self.path) as file:

            def put(piece: bytes) -> int:
                digest.update(piece)
                return file.write(piece)

            faiss.write_index(index, faiss.PyCallbackIOWriter(put))
        with write_hdf5(self._record, key) as record:
            record.update({**facts, "size": self.path.stat().st_size, "digest": digest.intdigest() >> 1})
