"""Turning texts into vectors: a transformers encoder, or any function."""

import json
import os
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from indexed.errors import MissingDependencyError, OptionError
from indexed.samples.base import whole_number

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
EmbeddingFunction = Callable[[list[str]], Any]

_MEGATRON_FILES = ("latest_checkpointed_iteration.txt", "mp_rank_00*", "model_optim_rng.pt", "*.distcp")
# Larger batches fall out of a CPU's cache, and run slower.
_CPU_BATCH_TOKENS = 1024
# Texts are tokenized, and sorted by length, this many at a time.
_WINDOW = 8192
_PROBES = ["The quick brown fox jumps over the lazy dog.", "for i in range(10): print(i)", "Ünïcode 1984"]


class Embedder:
    """A user's function, whose results are checked."""

    def __init__(self, function: EmbeddingFunction) -> None:
        self._function = function

    def __call__(self, texts: list[str]) -> np.ndarray:
        vectors = np.ascontiguousarray(self._embed(texts), np.float32)
        if vectors.ndim != 2 or len(vectors) != len(texts) or not vectors.shape[1]:
            raise OptionError(
                f"the embedder must give a vector for each text, but gave shape {vectors.shape} "
                f"for {len(texts)} texts"
            )
        if len(bad := np.flatnonzero(~np.isfinite(vectors).all(axis=1))):
            raise OptionError(f"the embedder gave NaN or infinity for the text {texts[bad[0]][:200]!r}")
        return vectors

    def _embed(self, texts: list[str]) -> Any:
        return self._function(texts)

    @cached_property
    def _probed(self) -> np.ndarray:
        return self(_PROBES)

    @property
    def width(self) -> int:
        return self._probed.shape[1]

    @property
    def identity(self) -> str:
        """A function is known by what it does to a few texts, less the digits that vary between runs."""
        scale = np.abs(self._probed).max() or 1
        digest = xxhash.xxh3_64_hexdigest(np.rint(self._probed / scale * 64).astype(np.int8).tobytes())
        return f"{getattr(self._function, '__qualname__', type(self._function).__qualname__)} {digest}"


class Encoder(Embedder):
    """The mean of a transformers model's last layer.

    A sentence-transformers model is pooled as it was trained. Any other is pooled as in Megatron:
    without the special tokens, and not normalized.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, batch_size: int = 128, max_length: int = 256
    ) -> None:
        path = Path(model).expanduser()
        if path.suffix == ".pt" or any(any(path.glob(name)) for name in _MEGATRON_FILES):
            raise OptionError(
                f"{model} is a Megatron checkpoint, which must be converted to the transformers format "
                "first. Give `embedder` the converted folder, with its tokenizer"
            )
        self._name = str(path.resolve()) if path.exists() else str(model)
        self._batch_size = whole_number("`bert_batch_size`", batch_size, at_least=1)
        self._max_length = whole_number("`bert_max_chunk_length`", max_length, at_least=3)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_parts"}

    @cached_property
    def _parts(self) -> tuple[Any, Any, list[str]]:
        """The tokenizer, the model, and the names of its sentence-transformers stages."""
        try:
            import torch
        except ImportError:
            raise MissingDependencyError.of("torch", "A transformers embedder") from None
        from transformers import AutoModel, AutoTokenizer, utils

        utils.logging.disable_progress_bar()
        try:
            tokenizer = AutoTokenizer.from_pretrained(self._name, trust_remote_code=False)
            model = AutoModel.from_pretrained(self._name, dtype=torch.float32, trust_remote_code=False)
            listing = utils.cached_file(
                self._name, "modules.json", _raise_exceptions_for_missing_entries=False
            )
        except (OSError, ValueError) as error:
            raise OptionError(f"the embedder {self._name} cannot be loaded: {error}") from None
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise OptionError(f"the embedder {self._name} has no tokenizer: save one in that folder")
        if model.config.is_encoder_decoder:
            model = model.get_encoder()
        stages = json.loads(Path(listing).read_bytes()) if listing else []
        device = "cuda" if torch.cuda.is_available() else "cpu"
        return tokenizer, model.to(device).eval(), [stage["type"].rpartition(".")[2] for stage in stages]

    @property
    def width(self) -> int:
        return self._parts[1].config.hidden_size

    @cached_property
    def identity(self) -> str:
        """By content, so that a model may move, and one trained further in place is noticed."""
        tokenizer, model, stages = self._parts
        facts = [
            self._max_length,
            stages,
            sorted(tokenizer.get_vocab().items()),
            tokenizer(_PROBES).input_ids,
        ]
        digest = xxhash.xxh3_64(json.dumps(facts).encode())
        for name, weights in model.named_parameters():
            if not name.startswith("pooler."):  # Unused, and random where a checkpoint lacks it.
                digest.update(weights.detach().cpu().contiguous().numpy())
        return digest.hexdigest()

    def _embed(self, texts: list[str]) -> np.ndarray:
        tokenizer = self._parts[0]
        limit = min(self._max_length, tokenizer.model_max_length)
        vectors = np.empty((len(texts), self.width), np.float32)
        for start in range(0, len(texts), _WINDOW):
            window = texts[start : start + _WINDOW]
            encoded = tokenizer(window, truncation=True, max_length=limit, return_special_tokens_mask=True)
            rows, special = encoded["input_ids"], encoded["special_tokens_mask"]
            for batch in self._batches(np.array([len(row) for row in rows])):
                vectors[start + batch] = self._pooled([rows[i] for i in batch], [special[i] for i in batch])
        return vectors

    def _batches(self, lengths: np.ndarray) -> Iterator[np.ndarray]:
        """Longest first, so that there is little padding, and a lack of memory shows at once."""
        order = np.argsort(-lengths, kind="stable")
        on_gpu = self._parts[1].device.type == "cuda"
        while len(order):
            fitting = len(order) if on_gpu else _CPU_BATCH_TOKENS // max(lengths[order[0]], 1)
            size = max(1, min(self._batch_size, fitting))
            yield order[:size]
            order = order[size:]

    def _pooled(self, rows: list[list[int]], special: list[list[int]]) -> np.ndarray:
        import torch

        tokenizer, model, stages = self._parts
        ids = np.full((len(rows), max(len(rows[0]), 1)), tokenizer.pad_token_id or 0)
        present = np.arange(ids.shape[1]) < np.array([len(row) for row in rows])[:, None]
        ids[present] = np.concatenate(rows)
        weights = present.astype(np.float32)
        if not stages:
            weights[present] -= np.concatenate(special)
        weights /= weights.sum(axis=1, keepdims=True).clip(1)
        with torch.inference_mode():
            tokens, mask, shares = (torch.from_numpy(a).to(model.device) for a in (ids, present, weights))
            states = model(input_ids=tokens, attention_mask=mask.long()).last_hidden_state
            means = (shares[:, None] @ states)[:, 0]
            return (torch.nn.functional.normalize(means) if "Normalize" in stages else means).cpu().numpy()
