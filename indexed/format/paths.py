"""The names of a dataset's files."""

import os

from indexed.storage.atomic import StrPath
from indexed.storage.places import is_file

MASK_SUFFIX = "_loss_mask"
_PAIR = (".bin", ".idx")
DATASET_ENDINGS = (*_PAIR, ".manifest", ".origins")


class PinnedUrl(str):
    """A URL that, pickled and opened again, leads to the same objects or to an error."""

    etags: tuple[str, str] | None = None
    cache_dir: StrPath | None = None


FORMATS = ("indexed", "flat", "npy")  # What tokens can be written as.


def dataset_prefix(path: StrPath) -> str:
    """The prefix of a dataset, given the prefix itself or the path of either file."""
    name = os.fspath(path)
    if name.startswith("~"):
        name = os.path.expanduser(name)
    # A prefix may itself end in .bin: `x.bin` names x.bin.idx when it is no file itself.
    is_prefix = os.path.isfile(idx_path(name)) and not os.path.isfile(name)
    return name[:-4] if name.endswith(_PAIR) and not is_prefix else name


def bin_path(prefix: StrPath) -> str:
    return f"{os.fspath(prefix)}.bin"


def idx_path(prefix: StrPath) -> str:
    path = f"{os.fspath(prefix)}.idx"
    if isinstance(prefix, PinnedUrl):
        path = PinnedUrl(path)
        vars(path).update(vars(prefix))
    return path


def dataset_exists(prefix: StrPath) -> bool:
    return is_file(idx_path(prefix)) and is_file(bin_path(prefix))


def manifest_path(prefix: StrPath) -> str:
    return f"{os.fspath(prefix)}.manifest"


def origins_path(prefix: StrPath) -> str:
    return f"{os.fspath(prefix)}.origins"


def dataset_files(prefix: StrPath) -> list[str]:
    """Every file that a dataset and its loss mask may have."""
    paths = (bin_path, idx_path, manifest_path, origins_path)
    return [path(each) for each in (prefix, f"{os.fspath(prefix)}{MASK_SUFFIX}") for path in paths]
