"""Hub names and folders, whose ids are AutoTokenizer's. Importing it takes seconds, so its work is cached."""

import json
import subprocess
import sys
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from indexed.errors import MissingFileError, TokenizerError
from indexed.text.tokenizer.auto_facts import Request, encode_with, examine, open_auto
from indexed.text.tokenizer.hub import downloaded_snapshot, is_hub_name
from indexed.text.tokenizer.reference import MAX_FILE_BYTES, digest, installed, read_file
from indexed.text.tokenizer.serialized import Described, Facts, SerializedTokenizer, remembered_facts

# Weights and data often share a tokenizer's folder.
_UNRELATED = {".safetensors", ".bin", ".idx", ".pt", ".pth", ".ckpt", ".distcp", ".gguf", ".onnx", ".h5"}
_UNRELATED |= {".msgpack", ".manifest", ".jsonl", ".gz", ".zst", ".parquet", ".arrow", ".npy", ".log"}

_FACTS_REVISION = 1  # Raise it when `examine` gives other facts.

_CHILD = (
    "import sys; sys.path[:] = sys.argv[1:]; from indexed.text.tokenizer.auto_facts import serve; serve()"
)


class LiveTokenizer(Described):
    """AutoTokenizer itself, for the classes that do part of their work in Python."""

    def __init__(self, request: Request, facts: Facts, *, add_special_tokens: bool) -> None:
        super().__init__(request.name, facts, add_special_tokens=add_special_tokens)
        self._request = request

    @cached_property
    def _auto(self) -> Any:
        return open_auto(self._request)

    def _encode(self, text: str) -> list[int]:
        return encode_with(self._auto, text, add_special_tokens=self._add_special_tokens)

    def _decode(self, ids: list[int]) -> str:
        return self._auto.decode(ids)

    def _vocabulary(self) -> dict[str, int]:
        return self._auto.get_vocab()


def from_pretrained(request: Request, *, add_special_tokens: bool) -> Described:
    name, fresh, content, commit = request.name, None, {}, None
    if Path(name).is_dir():
        request = replace(request, name=str(Path(name).absolute()))
        content = _folder_digests(Path(name))
    elif is_hub_name(name):
        if (snapshot := downloaded_snapshot(name, request.revision)) is None:
            fresh = _examine(request)
            snapshot = downloaded_snapshot(name, request.revision)
        if snapshot is not None:
            commit = snapshot.name
            request = replace(request, revision=commit)
    else:
        raise MissingFileError(
            f"the tokenizer {name} does not exist, and is not a hub name such as org/model"
        )

    files = {key: digest(read_file(path, "vocabulary file")) for key, path in request.files.items()}
    if fresh and snapshot is None:
        facts = fresh  # With no commit to key it by, a cached answer could go stale.
    else:
        key = [_FACTS_REVISION, installed("transformers"), asdict(request), content, files]
        facts = remembered_facts(name, key, lambda: fresh or _examine(request))

    if facts["live"]:
        live = LiveTokenizer(request, facts, add_special_tokens=add_special_tokens)
        # Python code and its settings decide the ids too, and no JSON captures them.
        live.name, live.recipe = name, [live.recipe, content or request.revision, files, live.library]
        tokenizer: Described = live
    else:
        tokenizer = SerializedTokenizer(name, facts, add_special_tokens=add_special_tokens)
    tokenizer.revision = commit
    return tokenizer


def _folder_digests(folder: Path) -> dict[str, str]:
    return {
        path.name: digest(path.read_bytes())
        for path in folder.iterdir()
        if path.suffix not in _UNRELATED and path.is_file() and path.stat().st_size <= MAX_FILE_BYTES
    }


def _examine(request: Request) -> Facts:
    if "transformers" in sys.modules:
        return examine(request)
    # A child can hide torch from transformers, and takes its memory with it.
    child = subprocess.run(
        [sys.executable, "-c", _CHILD, *map(str, sys.path)],
        input=json.dumps(asdict(request)).encode(),
        capture_output=True,
    )
    if child.returncode:
        last_words = child.stderr.decode(errors="replace").strip()[-500:]
        raise TokenizerError(f"loading {request.name} ended with status {child.returncode}: {last_words}")
    answer = json.loads(child.stdout.splitlines()[-1])
    if "error" in answer:
        raise TokenizerError(answer["error"])
    return answer
