"""Hub names and folders, whose ids are AutoTokenizer's. Importing it takes seconds, so its work is cached."""

import json
import sys
from dataclasses import asdict, replace
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from indexed.errors import MissingFileError, TokenizerError
from indexed.text.tokenizer.auto_facts import Request, encode_with, examine, open_auto
from indexed.text.tokenizer.bos import with_bos
from indexed.text.tokenizer.facts import Facts, installed, remembered_facts
from indexed.text.tokenizer.files import MAX_FILE_BYTES, Payload, TokenizerFile, content_digest
from indexed.text.tokenizer.hub import downloaded_snapshot, is_hub_name
from indexed.text.tokenizer.rank_files import from_tekken
from indexed.text.tokenizer.reference import Reference
from indexed.text.tokenizer.serialized import Described, SerializedTokenizer

# Weights and data often share a tokenizer's folder.
_UNRELATED = {".safetensors", ".bin", ".idx", ".pt", ".pth", ".ckpt", ".distcp", ".gguf", ".onnx", ".h5"}
_UNRELATED |= {".msgpack", ".manifest", ".jsonl", ".gz", ".zst", ".parquet", ".arrow", ".npy", ".log"}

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
        auto = open_auto(self._request)
        auto.split_special_tokens = self.specials_are_plain_text
        return auto

    def read_special_tokens_as_text(self) -> None:
        super().read_special_tokens_as_text()
        vars(self).pop("_auto", None)
        auto = self._auto
        ids = {token: auto.convert_tokens_to_ids(token) for token in self.special_strings}
        self._refuse_if_reached(
            [
                token
                for token, value in ids.items()
                if value != auto.unk_token_id
                and value in encode_with(auto, f"{token} a{token}", add_special_tokens=False)
            ]
        )

    def _encode(self, text: str) -> list[int]:
        return encode_with(self._auto, text, add_special_tokens=self._add_special_tokens)

    def _decode(self, ids: list[int]) -> str:
        return self._auto.decode(ids)

    def _vocabulary(self) -> dict[str, int]:
        return self._auto.get_vocab()


def from_pretrained(request: Request, *, add_special_tokens: bool) -> Reference:
    name, fresh, content, commit, snapshot = request.name, None, {}, None, None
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

    files = {key: TokenizerFile(path, "vocabulary file").digest for key, path in request.files.items()}
    facts: Facts
    if fresh and snapshot is None:
        # With no commit to key it by, a cached answer could go stale.
        facts = fresh | {"payload": Payload.in_memory(fresh.get("payload", b""))}
    else:
        key = [installed("transformers"), bool(find_spec("mistral_common")), asdict(request), content, files]
        examined = cache(lambda: fresh or _examine(request))
        # Offline, AutoTokenizer makes do with part of a commit, and the rest may arrive later.
        present = _downloaded_files(snapshot)
        facts = remembered_facts(name, "tokenizers", [key, present], examined)
        if (completed := _downloaded_files(snapshot)) != present:  # Online, it has just fetched the rest.
            facts = remembered_facts(name, "tokenizers", [key, completed], examined)

    tokenizer: Reference
    if "tekken" in facts:
        tokenizer = from_tekken(facts["tekken"])
        tokenizer.name = name
        tokenizer = with_bos(tokenizer, add_special_tokens and bool(facts["frame"][0]))
    elif facts["live"]:
        live = LiveTokenizer(request, facts, add_special_tokens=add_special_tokens)
        # Python code and its settings decide the ids too, and no JSON captures them.
        live.name, live.recipe = name, [live.recipe, content or request.revision, files, live.library]
        tokenizer = live
    else:
        tokenizer = SerializedTokenizer(name, facts, add_special_tokens=add_special_tokens)
    tokenizer.revision = commit
    return tokenizer


def _folder_digests(folder: Path) -> dict[str, str]:
    return {
        path.name: content_digest(path)
        for path in folder.iterdir()
        if path.suffix not in _UNRELATED and path.is_file() and path.stat().st_size <= MAX_FILE_BYTES
    }


def _downloaded_files(snapshot: Path | None) -> list[str]:
    paths = snapshot.iterdir() if snapshot else ()
    return sorted(path.name for path in paths if path.suffix not in _UNRELATED)


def _examine(request: Request) -> Facts:
    if "transformers" in sys.modules:
        return examine(request)
    import subprocess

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
    return answer | {"payload": answer["payload"].encode()} if "payload" in answer else answer
