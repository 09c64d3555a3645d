"""Finding what is already downloaded from the Hugging Face Hub, with no network call."""

import re
from pathlib import Path

from indexed.errors import TokenizerError

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def is_hub_name(name: str) -> bool:
    return _HUB_NAME.fullmatch(name) is not None


def downloaded_snapshot(name: str, revision: str | None) -> Path | None:
    """The folder of this revision in the Hub's cache. It is named after the commit, and may lack files."""
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    commit = revision or "main"
    if (ref := repository / "refs" / commit).is_file():
        commit = ref.read_text().strip()
    snapshot = repository / "snapshots" / commit
    return snapshot if commit and snapshot.is_dir() else None


def commit_of(file: str) -> str | None:
    """The commit that a file in the Hub's cache belongs to."""
    folder = Path(file).parent
    return folder.name if folder.parent.name == "snapshots" else None


def model_file(name: str, file: str, revision: str | None) -> str:
    """The path of one file of a folder or hub model."""
    if Path(name).is_dir() or not is_hub_name(name):
        return str(Path(name, file))
    if (snapshot := downloaded_snapshot(name, revision)) and (snapshot / file).is_file():
        return str(snapshot / file)

    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(name, file, revision=revision)
    except Exception as error:  # Its HTTP library's errors share no base with its own.
        raise TokenizerError(f"{name} is no folder, and its {file} cannot be downloaded: {error}") from error
