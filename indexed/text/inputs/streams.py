"""Opens a source: as stored, unpacked, or as text."""

import bz2
import codecs
import io
import lzma
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from isal import igzip, isal_zlib

from indexed.errors import InputError
from indexed.text.inputs.remote import is_url, naming_failures, open_url
from indexed.text.inputs.signatures import refuse_other_kind_of_file
from indexed.text.inputs.sources import STDIN, Source

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_ARCHIVE_ERRORS: Any = (EOFError, OSError, isal_zlib.error, lzma.LZMAError, zstd.ZstdError)
_UNDECODABLE = "indexed.undecodable"
# A lone surrogate is not valid UTF-8, so the parser later names the line that held the bad bytes.
codecs.register_error(_UNDECODABLE, lambda error: ("\udcff", error.end))


def _open_zstd(file: IO[bytes]) -> Any:
    # Corpora packed with `zstd --long=31` need more than the default window.
    return zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31})


_OPENERS: dict[str, Callable[[Any], Any]] = {
    "gzip": igzip.open,
    "zstd": _open_zstd,
    "xz": lzma.open,
    "bzip2": bz2.open,
}


@contextmanager
def open_stored(source: Source, *, in_order: bool = False) -> Iterator[Any]:
    if is_url(source.path):
        with naming_failures(source.path), open_url(source.path, in_order=in_order) as file:
            yield file
    else:
        is_stdin = source.path == STDIN
        with open(0 if is_stdin else source.path, "rb", -1 if in_order else 0, closefd=not is_stdin) as file:
            yield file


class _Counted(io.RawIOBase):
    """Counts the bytes read, which a pipe or a download cannot tell."""

    def __init__(self, file: IO[bytes], source: Source) -> None:
        self._file, self._source, self.count = file, source, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        self.count += len(data)
        if not data and self.count < (self._source.size or 0):
            raise InputError(f"{self._source.label} is cut short: it ended after {self.count:,} bytes")
        buffer[: len(data)] = data
        return len(data)


@contextmanager
def _unpacked(source: Source, encoding: str) -> Iterator[tuple[Any, _Counted]]:
    with ExitStack() as stack:
        counted = _Counted(stack.enter_context(open_stored(source, in_order=True)), source)
        stream = io.BufferedReader(counted, 1 << 18)
        try:
            if source.compression:
                if source.size == 0:
                    raise EOFError("the file is empty")
                stream = stack.enter_context(_OPENERS[source.compression](stream))
            yield stream, counted
        except UnicodeError as error:
            raise InputError(f"{source.label} is not {encoding}: {error}") from error
        except _ARCHIVE_ERRORS as error:
            if not source.compression or getattr(error, "errno", None):
                raise
            raise InputError(
                f"{source.label} is cut short or is not {source.compression}: {error}"
            ) from error


def read_chunks(source: Source, encoding: str, size: int) -> Iterator[tuple[bytes, int]]:
    """UTF-8 chunks of about `size` bytes, each with the number of the file's own bytes read so far."""
    with _unpacked(source, encoding) as (stream, counted):
        if encoding != "utf-8":
            stream = io.TextIOWrapper(stream, encoding, errors=_UNDECODABLE, newline="")
        while chunk := stream.read(size):
            yield chunk.encode(errors="surrogatepass") if isinstance(chunk, str) else chunk, counted.count


@contextmanager
def open_text(source: Source, encoding: str, newline: str | None) -> Iterator[tuple[IO[str], _Counted]]:
    with _unpacked(source, encoding) as (stream, counted):
        start = stream.peek(256)[:256]
        if encoding == "utf-8":
            refuse_other_kind_of_file(source, start.removeprefix(codecs.BOM_UTF8))
            encoding = "utf-8-sig"
        else:
            refuse_other_kind_of_file(source, start.decode(encoding, errors="ignore").encode())
        yield io.TextIOWrapper(stream, encoding, errors=_UNDECODABLE, newline=newline), counted
