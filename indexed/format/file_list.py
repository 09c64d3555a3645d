"""The list of the datasets that per-file jobs write into a folder: their order, and which are missing.

It lies in FOLDER/per-file.manifest/. That is a folder, since Megatron's merge_datasets.py fails on a stray
file, and its ending keeps it from being taken for input. No file in it is ever changed: a writer adds the
next generation, and then deletes those that it has read. Writers that overlap leave several files, which
readers join. So no lock is needed, and S3 has none.
"""

import glob
import heapq
import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import msgspec

from indexed.errors import FormatError, MissingFileError, StorageError
from indexed.storage import s3
from indexed.storage.atomic import StagingFolder, hidden_folder, publish, remove_abandoned, remove_if_empty
from indexed.storage.cache import content_key
from indexed.storage.places import folder_entries

VERSION = 1
LIST_FOLDER = "per-file.manifest"
_NAME = re.compile(r"(\d+)-[0-9a-f]{32}\.manifest")
_MAGIC = re.compile(r"[*?\[]")
_MISSING_SHOWN = 10


class Entry(NamedTuple):
    """One dataset. Its `path` below the folder is that of the file which its commit writes last."""

    input: str
    stem: str  # Such as "2024/web".
    ending: str  # Such as "_text_document.idx", or ".bin" for a flat file.

    @property
    def path(self) -> str:
        return self.stem + self.ending


class _Stored(msgspec.Struct):
    version: int
    datasets: list[Entry]


def joined(old: Sequence[Entry], new: Sequence[Entry]) -> list[Entry]:
    """All entries, each once. Sorted lists stay sorted, and naming only a few files again moves none."""
    by_path = {entry.path: entry for entry in new}
    others = [entry for entry in old if entry.path not in by_path]
    if others and len(others) + len(new) == len(old):
        return [by_path.get(entry.path, entry) for entry in old]
    return list(heapq.merge(others, new, key=lambda entry: entry.input))


class FileList:
    """The list as it is now. It has no entries if the folder has none."""

    def __init__(self, folder: str) -> None:
        self._place = os.path.join(folder, LIST_FOLDER)
        self._generations = self._list()
        while True:
            try:
                self.entries: list[Entry] = reduce(joined, map(_read, self._generations), [])
                return
            except FileNotFoundError:
                before, self._generations = self._generations, self._list()
                if before == self._generations:  # Otherwise a writer has replaced it meanwhile.
                    raise

    def _list(self) -> dict[str, int]:
        paths = folder_entries(self._place) or []
        found = [(int(name[1]), path) for path in paths if (name := _NAME.fullmatch(os.path.basename(path)))]
        return {path: generation for generation, path in sorted(found)}

    def replace(self, entries: list[Entry]) -> None:
        """Write nothing if these are the entries already."""
        staging = Path(self._place, "next")
        if not s3.is_url(self._place):  # A killed writer may have left its draft.
            remove_abandoned(hidden_folder(staging))
            remove_if_empty(hidden_folder(staging))
        if entries == self.entries and len(self._generations) == 1:
            return
        generation = max(self._generations.values(), default=0) + 1
        path = os.path.join(self._place, f"{generation}-{content_key(entries)}.manifest")
        # Unlike msgspec, json can store a file name that is not UTF-8.
        rows = ",\n".join(map(json.dumps, entries))
        data = f'{{"version": {VERSION}, "datasets": [\n{rows}\n]}}\n'.encode()
        if s3.is_url(path):
            s3.request("put_object", path, Body=data)
            for old in self._generations:
                s3.request("delete_object", old)
        else:
            with StagingFolder(staging) as folder:
                (folder / "list").write_bytes(data)
                publish(folder / "list", path)
            for old in self._generations:
                Path(old).unlink(missing_ok=True)
        self.entries, self._generations = entries, {path: generation}


def _read(path: str) -> list[Entry]:
    data = s3.request("get_object", path)["Body"] if s3.is_url(path) else Path(path).read_bytes()
    try:
        stored = json.loads(data)
        if stored["version"] <= VERSION:
            entries = msgspec.convert(stored, _Stored).datasets
            if odd := next((each for each in entries if {"", ".."} & set(each.path.split("/"))), None):
                raise ValueError(f"{odd.path} is no path below the folder")
            return entries
    except (ValueError, TypeError, KeyError, RecursionError, msgspec.MsgspecError) as error:
        raise FormatError(f"{path} is damaged ({error}): delete it, and run the job again") from None
    raise FormatError(f"{path} has version {stored['version']}, which needs a newer release of indexed")


def finished(folder: str, entries: Collection[Entry]) -> set[Entry]:
    """Those whose datasets exist in `folder`."""
    if not s3.is_url(folder):
        return {entry for entry in entries if os.path.isfile(os.path.join(folder, entry.path))}
    there = set(s3.urls_from(os.path.join(folder, ""), recursive=True)) if entries else set()
    return {entry for entry in entries if os.path.join(folder, entry.path) in there}


class Listed(NamedTuple):
    """The datasets of a list that one folder or glob covers, in order."""

    name: str
    folder: str  # The part of `name` that the entries' paths start from.
    entries: list[Entry]
    missing: list[Entry]
    place: str  # The list's own folder.

    def prefix(self, entry: Entry) -> str:
        return os.path.join(self.folder, entry.path).rpartition(".")[0]

    def missing_inputs(self) -> list[str]:
        return list(dict.fromkeys(entry.input for entry in self.missing))

    def check_complete(self) -> None:
        if missing := self.missing_inputs():
            total = len({entry.input for entry in self.entries})
            more = len(missing) - _MISSING_SHOWN
            shown = ", ".join(missing[:_MISSING_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
            raise MissingFileError(
                f"{self.name} lacks {len(missing):,} of its job's {total:,} files: {shown}. Run the job "
                f"again to finish them. To do without them, delete those inputs first, or {self.place}"
            )


def listed_under(name: str) -> Listed | None:
    """What the list in or above a folder or glob has for it. None if no per-file job writes there."""
    folder, pattern = name, None
    if not os.path.isdir(name) and (_MAGIC.search(name) or not s3.is_url(name)):
        fixed = _MAGIC.split(name)[0]
        folder = fixed[: fixed.rfind("/") + 1]
        pattern = name[len(folder) :]
    for above, below in _folders_above(folder):
        entries = []
        # The right to read a folder need not cover those above it.
        with suppress(*((PermissionError, StorageError) if below else ())):
            entries = FileList(above).entries
        entries = [
            each._replace(stem=each.stem[len(below) :]) for each in entries if each.stem.startswith(below)
        ]
        if entries and pattern is not None:
            entries = _matching(entries, pattern)
        if entries:
            done = finished(folder, entries)
            missing = [entry for entry in entries if entry not in done]
            return Listed(name, folder, entries, missing, os.path.join(above, LIST_FOLDER))
    return None


def listed_below(name: str) -> list[Listed]:
    """What a local glob covers of the lists in folders that it reaches through a wildcard."""
    if s3.is_url(name) or os.path.isdir(name):
        return []
    parts, found = name.split("/"), {}
    for depth, part in enumerate(parts, 1):
        start = "/".join(parts[:depth])
        rest = parts[depth - 1 :] if part == "**" else parts[depth:]  # Two stars go on below the list.
        if not (rest and _MAGIC.search(start)):
            continue
        for place in sorted(glob.glob(os.path.join(start, LIST_FOLDER), recursive=True)):
            if listed := listed_under(os.path.join(os.path.dirname(place), *rest)):
                found[listed.name] = listed
    return list(found.values())


def _folders_above(folder: str) -> Iterator[tuple[str, str]]:
    """The folder and then each one above it, with the way from there back down."""
    is_url = s3.is_url(folder)
    parts = (folder if is_url else os.path.abspath(folder)).rstrip("/").split("/")
    for depth in range(len(parts), 2 if is_url else 0, -1):
        yield "/".join(parts[:depth]) + "/", "".join(f"{part}/" for part in parts[depth:])


def _matching(entries: list[Entry], pattern: str) -> list[Entry]:
    from fsspec.utils import glob_translate

    # As for `glob`, two stars are special only as a whole name.
    parts = (part if part == "**" else re.sub(r"\*+", "*", part) for part in pattern.split("/"))
    fits = re.compile(glob_translate("/".join(parts))).match
    return [
        entry
        for entry in entries
        if any(fits(entry.path.rpartition(".")[0] + ending) for ending in ("", ".bin", ".idx"))
    ]
