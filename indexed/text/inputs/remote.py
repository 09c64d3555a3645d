"""Inputs that a URL names, through fsspec."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from indexed.errors import IndexedError, InputError, MissingDependencyError, MissingFileError
from indexed.text.inputs.web import Download, web_options

_VERSION_FIELDS = ("ETag", "etag", "blob_id", "generation", "mtime", "LastModified", "Last-Modified")
_BLOCK_BYTES = 1 << 25
_HUB_COMMIT = re.compile(r"hf://[^@]+@[0-9a-f]{40}/")


def is_url(name: str) -> bool:
    return re.match(r"[a-zA-Z][\w+.-]*(://|::\w+://)", name) is not None


def is_web(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def without_secrets(url: str) -> str:
    """A password or a signed query has no place in a manifest."""
    return re.sub(r"://[^/@]*:[^/@]*@", "://", url.partition("?")[0] if is_web(url) else url)


@contextmanager
def naming_failures(url: str) -> Iterator[None]:
    try:
        yield
    except IndexedError:
        raise
    except ImportError as error:
        if url.startswith("s3") or is_web(url):
            raise MissingDependencyError.of("aiohttp" if is_web(url) else "s3fs", "This URL") from error
        raise MissingDependencyError(f"{without_secrets(url)}: {error}") from error
    except Exception as error:  # Each file system has error types of its own.
        cause = error.__cause__ or error
        reason = f"{type(cause).__name__}: {cause}".replace(url, without_secrets(url))
        raise InputError(f"cannot read {without_secrets(url)}: {reason}") from error


def _locate(url: str) -> tuple[Any, str]:
    from fsspec.core import url_to_fs

    options = web_options() if is_web(url) else {}
    if container := re.search(r"::(https?)://", url):
        options = {container[1]: web_options()}
    system, path = url_to_fs(url, **options)
    return system, path


def _size_and_version(info: dict[str, Any]) -> tuple[int | None, str | None]:
    version = next((str(info[name]).strip('"') for name in _VERSION_FIELDS if info.get(name)), None)
    return info.get("size"), version


def describe(url: str) -> tuple[int | None, str | None]:
    with naming_failures(url):
        system, path = _locate(url)
        if not _HUB_COMMIT.match(url):  # Any other file may have changed since its folder was listed.
            system.invalidate_cache(path)
        return _size_and_version(system.info(path))


def listing(url: str) -> tuple[str | None, dict[str, tuple[int | None, str | None]]]:
    """The folder that `url` names, if it does, and its files or matches with their sizes and versions."""
    if is_web(url) and "*" not in url.partition("?")[0]:
        return None, {url: describe(url)}
    with naming_failures(url):
        system, path = _locate(url)
        system.invalidate_cache()
        if glob.has_magic(path):
            folder, found = None, system.glob(path, detail=True)
        elif system.isdir(path):
            folder, found = system.unstrip_protocol(path), system.find(path, detail=True)
        else:
            return None, {url: describe(url)}
    _, chained, container = url.partition("::")
    files = {
        system.unstrip_protocol(name) + chained + container: _size_and_version(info)
        for name, info in sorted(found.items())
        if info["type"] == "file" and not name.rpartition("/")[2].startswith(".") and name[-1] != "/"
    }
    if not files:
        raise MissingFileError(f"no input file matches {without_secrets(url)}")
    return folder, {name: describe(name) for name in files} if is_web(url) else files


def open_url(url: str, *, in_order: bool, offset: int) -> Any:
    system, path = _locate(url)
    if not in_order:
        return system.open(path, "rb", cache_type="none")
    if is_web(url):
        return Download(system, path, offset)
    # The hub limits the number of requests. Its stream takes one, but cannot seek.
    if url.startswith("hf://") and not offset:
        return system.open(path, "rb", block_size=0)
    file = system.open(path, "rb", block_size=_BLOCK_BYTES)
    if offset:
        file.seek(offset)
    return file
