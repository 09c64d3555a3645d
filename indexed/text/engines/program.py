"""A tokenizer as stages and a model, and how that is kept in the cache."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np

from indexed.native import source_digest
from indexed.storage.array_cache import CachedArrays
from indexed.storage.cache import user_cache_dir
from indexed.text.engines.models import Model, WordCache
from indexed.text.engines.stages import Batch, Buffers, SplitAtTokens, Stage, Unsupported
from indexed.text.tokenizer.base import Encoded, JsonBackend, PiecesBackend, RanksBackend, Tokenizer
from indexed.text.utf8 import Utf8Texts


@dataclass
class Program:
    stages: list[Stage]
    model: Model
    # Whether each token stands for as many bytes of an NFC text as it is long, unless some were dropped.
    is_byte_level: bool = False
    # Whether a text's ids are those of its parts between spaces, each encoded alone.
    splits_at_spaces: bool = False
    specials: SplitAtTokens | None = None  # Finds the texts that hold one of the tokenizer's special strings.

    def encode(
        self, texts: Utf8Texts, buffers: Buffers, cache: WordCache, normalize: Callable[[str], str]
    ) -> tuple[Encoded, np.ndarray]:
        """The texts' own ids, with no BOS or EOS, and the texts for which only the reference knows them."""
        batch = Batch.of(texts, buffers, normalize)
        for stage in self.stages:
            stage(batch)
        return self.model.encode(batch, cache), np.flatnonzero(batch.for_reference)

    def count_specials(self, texts: Utf8Texts, buffers: Buffers) -> int:
        if self.specials is None:
            return 0
        batch = Batch.of(texts, buffers)
        self.specials(batch)
        return int(batch.for_reference.sum())


_CLASSES = {kind.__name__: kind for kind in (Program, Model, *get_args(Stage))}


def code_digest() -> list[str]:
    """Changes with the code that makes or reads a program, so that nothing stale is used."""
    text = Path(__file__).parents[1]
    return [source_digest(text / name) for name in ("engines", "kernels", "tokenizer")]


def cached_program(tokenizer: Tokenizer, key: str) -> Program:
    """Raises `Unsupported`. The tables are mapped, so all workers on a machine share them."""
    arrays = CachedArrays("engine", key, partial(_arrays, tokenizer), [user_cache_dir() / "engines"]).arrays
    return _restored(json.loads(arrays["layout"].tobytes()), arrays)


def build_program(tokenizer: Tokenizer) -> Program:
    # Imported here, since a worker finds the program in the cache.
    from indexed.text.engines import from_json, from_ranks, from_sentencepiece

    backend = tokenizer.backend()
    if isinstance(backend, JsonBackend):
        program = from_json.translate(backend)
    elif isinstance(backend, PiecesBackend):
        program = from_sentencepiece.translate(backend)
    elif isinstance(backend, RanksBackend):
        program = from_ranks.translate(backend)
    else:
        raise Unsupported("it is not BPE, Unigram or WordPiece, or does part of its work in Python")
    if strings := list(filter(None, tokenizer.special_strings)):
        program.specials = SplitAtTokens.marking(strings)
    return program


def _arrays(tokenizer: Tokenizer) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}

    def stored(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            arrays[name := str(len(arrays))] = value
            return {"array": name}
        if is_dataclass(value):
            parts = {each.name: stored(getattr(value, each.name)) for each in fields(value) if each.init}
            return {"class": type(value).__name__, "fields": parts}
        return list(map(stored, value)) if isinstance(value, list) else {"value": value}

    layout = json.dumps(stored(build_program(tokenizer))).encode()
    return arrays | {"layout": np.frombuffer(layout, np.uint8)}


def _restored(layout: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if isinstance(layout, list):
        return [_restored(each, arrays) for each in layout]
    if "class" in layout:
        return _CLASSES[layout["class"]](
            **{name: _restored(each, arrays) for name, each in layout["fields"].items()}
        )
    return arrays[layout["array"]] if "array" in layout else layout["value"]
