"""Reads a source from front to back, as UTF-8 bytes."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import IO, Any

from indexed.errors import InputError
from indexed.text.inputs.sources import Source

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_UNDECODABLE = "indexed.undecodable"
# A lone surrogate is not valid UTF-8, so the parser later names the line that held the bad bytes.
codecs.register_error(_UNDECODABLE, lambda error: ("\udcff", error.end))


def _open_zstd(file: IO[bytes]) -> Any:
    # Corpora packed with `zstd --long=31` need more than the default window.
    return zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31})


_OPENERS: dict[str, Callable[[IO[bytes]], Any]] = {"gzip": gzip.open, "zstd": _open_zstd}


def read_chunks(source: Source, encoding: str, size: int) -> Iterator[tuple[bytes, int]]:
    """Chunks of about `size` bytes, each with the number of the file's own bytes read so far."""
    with ExitStack() as stack:
        raw = stack.enter_context(open(source.path, "rb"))
        stream = stack.enter_context(_OPENERS[source.compression](raw)) if source.compression else raw
        if encoding != "utf-8":
            stream = io.TextIOWrapper(stream, encoding, errors=_UNDECODABLE, newline="")
        delivered = 0
        try:
            if source.compression and source.size == 0:
                raise EOFError("the file is empty")
            while chunk := stream.read(size):
                data = chunk.encode(errors="surrogatepass") if isinstance(chunk, str) else chunk
                delivered += len(data)
                yield data, delivered if source.size is None else raw.tell()
        except UnicodeError as error:
            raise InputError(f"{source.path} is not {encoding}: {error}") from error
        except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
            raise InputError(f"{source.path} is cut short or is not {source.compression}: {error}") from error
