"""Unpacks a compressed file: all of it, or with an error."""

import bz2
import io
import lzma
import sys
from collections.abc import Callable
from typing import IO, Any

from isal import igzip, isal_zlib

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

UNPACKING_ERRORS: Any = (EOFError, OSError, isal_zlib.error, lzma.LZMAError, zstd.ZstdError)
_READ_BYTES = 1 << 16


class _EveryStream(io.RawIOBase):
    """`lzma.open` and `bz2.open` end in silence at padding, or at a later stream with a damaged start."""

    def __init__(self, file: IO[bytes], new_decoder: Callable[[], Any]) -> None:
        self._file, self._new_decoder, self._decoder = file, new_decoder, new_decoder()

    def readable(self) -> bool:
        return True

    def _start_of_next_stream(self) -> bytes:
        packed = self._decoder.unused_data.lstrip(b"\0")
        while not packed and (more := self._file.read(_READ_BYTES)):
            packed = more.lstrip(b"\0")
        return packed

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data:
            packed = b""
            if self._decoder.eof:
                if not (packed := self._start_of_next_stream()):
                    return 0
                self._decoder = self._new_decoder()
            elif self._decoder.needs_input and not (packed := self._file.read(_READ_BYTES)):
                raise EOFError("the file ends inside a stream")
            data = self._decoder.decompress(packed, len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _open_zstd(file: IO[bytes]) -> Any:
    # Corpora packed with `zstd --long=31` need more than the default window.
    return zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31})


UNPACKERS: dict[str, Callable[[Any], Any]] = {
    "gzip": igzip.open,
    "zstd": _open_zstd,
    "xz": lambda file: io.BufferedReader(_EveryStream(file, lzma.LZMADecompressor)),
    "bzip2": lambda file: io.BufferedReader(_EveryStream(file, bz2.BZ2Decompressor)),
}
