"""The names of a dataset's files, and the order in which they appear."""

import os

from indexed.storage.atomic import StrPath, publish_together, sync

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
    files = {staged_bin: bin_path(prefix)}
    if staged_manifest is not None:
        files[staged_manifest] = manifest_path(prefix)
    for staged in (*files, staged_idx):
        sync(staged)
    publish_together(files, commits={staged_idx: idx_path(prefix)}, stale=[manifest_path(prefix)])
