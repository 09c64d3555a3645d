"""Opens a source: as stored, unpacked, or as text."""

import codecs
import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any

from indexed.errors import InputError
from indexed.text.inputs.compression import UNPACKERS, UNPACKING_ERRORS
from indexed.text.inputs.remote import is_url, naming_failures, open_url
from indexed.text.inputs.signatures import SIGNATURE_BYTES, refuse_other_kind_of_file
from indexed.text.inputs.sources import STDIN, Source

_UNDECODABLE = "indexed.undecodable"
# A lone surrogate is not valid UTF-8, so the parser later names the line that held the bad bytes.
codecs.register_error(_UNDECODABLE, lambda error: ("\udcff", error.end))


def changed(source: Source) -> InputError:
    return InputError(f"{source.label} changed while it was being read; run the job again")


@contextmanager
def open_stored(source: Source, *, in_order: bool = False, offset: int = 0) -> Iterator[Any]:
    """With `in_order` the file is a stream from `offset` on, and otherwise it can seek."""
    if not is_url(source.path):
        is_stdin = source.path == STDIN
        with open(0 if is_stdin else source.path, "rb", -1 if in_order else 0, closefd=not is_stdin) as file:
            if offset:
                file.seek(offset)
            yield file
        return
    try:
        with naming_failures(source.path), open_url(source.path, in_order=in_order, offset=offset) as file:
            yield file
    except InputError as error:
        # A replaced object shows as a failed condition, as damage or as an early end.
        has_changed = False
        with suppress(InputError):
            has_changed = source.has_changed()
        if has_changed:
            raise changed(source) from error
        raise


class _Counted(io.RawIOBase):
    """Counts the bytes read, which a pipe or a download cannot tell."""

    def __init__(self, file: IO[bytes], source: Source, offset: int) -> None:
        self._file, self._source, self.count = file, source, offset

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        self.count += len(data)
        if not data and self.count < (self._source.size or 0):
            raise InputError(f"{self._source.label} is cut short: it ended after {self.count:,} bytes")
        buffer[: len(data)] = data
        return len(data)


def _compressions(source: Source, file: Any) -> list[str]:
    """From the outside in. A web server may declare the file's own compression, or add one."""
    declared = getattr(file, "content_encoding", "")
    added = None if declared in ("", "identity", source.compression) else declared
    if added and added not in UNPACKERS:
        raise InputError(f"{source.label} is served with Content-Encoding {added!r}: download it first")
    return [name for name in (added, source.compression) if name]


@contextmanager
def _unpacked(source: Source, encoding: str, offset: int = 0) -> Iterator[tuple[Any, _Counted]]:
    with ExitStack() as stack:
        file = stack.enter_context(open_stored(source, in_order=True, offset=offset))
        counted, compressions = _Counted(file, source, offset), _compressions(source, file)
        stream = io.BufferedReader(counted, 1 << 18)
        try:
            for name in compressions:
                if not stream.peek(1):
                    raise EOFError("the file is empty")
                stream = stack.enter_context(UNPACKERS[name](stream))
            yield stream, counted
        except UnicodeError as error:
            raise InputError(f"{source.label} is not {encoding}: {error}") from error
        except UNPACKING_ERRORS as error:
            if not compressions or getattr(error, "errno", None):
                raise
            raise InputError(f"{source.label} is cut short or is not {compressions[-1]}: {error}") from error


def read_chunks(source: Source, encoding: str, size: int, *, offset: int = 0) -> Iterator[tuple[bytes, int]]:
    """UTF-8 chunks of about `size` bytes, each with the number of the file's own bytes read so far.

    `offset` is for a file that is stored as UTF-8, without compression.
    """
    with _unpacked(source, encoding, offset) as (stream, counted):
        if encoding != "utf-8":
            stream = io.TextIOWrapper(stream, encoding, errors=_UNDECODABLE, newline="")
        while chunk := stream.read(size):
            yield chunk.encode(errors="surrogatepass") if isinstance(chunk, str) else chunk, counted.count


@contextmanager
def open_text(source: Source, encoding: str, newline: str | None) -> Iterator[tuple[IO[str], _Counted]]:
    with _unpacked(source, encoding) as (stream, counted):
        start = stream.peek(SIGNATURE_BYTES)[:SIGNATURE_BYTES]
        if encoding == "utf-8":
            refuse_other_kind_of_file(source, start.removeprefix(codecs.BOM_UTF8))
            encoding = "utf-8-sig"
        else:
            refuse_other_kind_of_file(source, start.decode(encoding, errors="ignore").encode())
        yield io.TextIOWrapper(stream, encoding, errors=_UNDECODABLE, newline=newline), counted
