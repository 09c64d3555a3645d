"""The names of a dataset's files, and the order in which they appear."""

import os
from pathlib import Path

from indexed.storage.atomic import StrPath, sync

_PAIR = (".bin", ".idx")


def dataset_prefix(path: StrPath) -> str:
    """The prefix of a dataset, given the prefix itself or the path of either file."""
    name = os.fspath(path)
    # A prefix may itself end in .bin: `x.bin` names x.bin.idx when it is no file itself.
    is_prefix = os.path.isfile(idx_path(name)) and not os.path.isfile(name)
    return name[:-4] if name.endswith(_PAIR) and not is_prefix else name


def bin_path(prefix: StrPath) -> str:
    return f"{os.fspath(prefix)}.bin"


def idx_path(prefix: StrPath) -> str:
    return f"{os.fspath(prefix)}.idx"


def manifest_path(prefix: StrPath) -> str:
    return f"{os.fspath(prefix)}.manifest"


def publish_dataset(
    prefix: StrPath, *, staged_bin: StrPath, staged_idx: StrPath, staged_manifest: StrPath | None = None
) -> None:
    """Move complete files into place. No crash leaves an .idx beside another dataset's tokens."""
    moves = [(staged_bin, bin_path(prefix))]
    if staged_manifest is not None:
        moves.append((staged_manifest, manifest_path(prefix)))
    for staged, _ in moves:
        sync(staged)
    sync(staged_idx)

    index = Path(idx_path(prefix))
    index.unlink(missing_ok=True)
    Path(manifest_path(prefix)).unlink(missing_ok=True)
    sync(index.parent)
    for staged, final in moves:
        os.replace(staged, final)
    sync(index.parent)
    os.replace(staged_idx, index)
    sync(index.parent)
