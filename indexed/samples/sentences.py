"""What BERT and T5 samples share: the sentence map, the tokenizer's ids, and each sample's random stream."""

from collections.abc import Mapping
from dataclasses import astuple
from functools import lru_cache, partial
from numbers import Real
from typing import Any

import numpy as np

from indexed.errors import OptionError, TokenizerError
from indexed.noise.masked_lm import Masking, Vocabulary
from indexed.order.sentences import LONGEST_SENTENCE, UNLIMITED, sentence_map
from indexed.rng.twister import Words, mt19937
from indexed.samples.base import SampleDataset, whole_number
from indexed.samples.data import Data, array_digest, cached_indices, checked_tokenizer, recorded_tokenizer
from indexed.storage.array_cache import Arrays, CachedArrays
from indexed.storage.atomic import StrPath
from indexed.storage.cache import content_key
from indexed.text.tokenizer.base import Tokenizer
from indexed.text.tokenizer.load import load_tokenizer

Documents = range | np.ndarray

_ROLES = ("cls", "sep", "mask", "bos", "eos")


class SentenceDataset(SampleDataset):
    """Samples that are runs of sentences from one document."""

    data: Data
    masking: Masking
    seed: int
    _indices: CachedArrays

    def __init__(
        self,
        data: Data,
        masking: Masking,
        *,
        max_tokens: int,
        min_sentences: int,
        short_seq_probability: float,
        num_samples: int | None,
        seed: int,
        cache_dir: StrPath | None,
        documents: Documents | None,
    ) -> None:
        if not 0 < masking.probability < 1:
            raise OptionError(f"masking_probability must be above 0 and below 1, not {masking.probability}")
        if masking.probability * max_tokens < 1:
            raise OptionError(
                f"masking_probability={masking.probability} of {max_tokens} tokens is less than one token: "
                "raise it or seq_length"
            )
        if not isinstance(short_seq_probability, Real) or not 0 <= short_seq_probability <= 1:
            raise OptionError(f"short_seq_probability must be 0 to 1, not {short_seq_probability!r}")
        self.data, self.masking = data, masking
        self.seed = whole_number("seed", seed, at_least=0, below=2**32)
        self.documents = checked_documents(documents, data)
        options: dict[str, Any] = {
            "epochs": 1 if num_samples is None else UNLIMITED,
            "max_samples": UNLIMITED
            if num_samples is None
            else whole_number("num_samples", num_samples, at_least=0),
            "max_length": max_tokens,
            "short_probability": float(short_seq_probability),
            "seed": self.seed,
            "min_sentences": min_sentences,
        }
        self._indices = sentence_index(data, self.documents, cache_dir, **options)
        self.fingerprint = content_key(
            [type(self).__name__, self._indices.key, list(map(float, astuple(masking)))]
        )

    @property
    def sample_index(self) -> np.ndarray:
        """A row for each sample: its first sentence, its end sentence and its target length."""
        return self._indices["sample_index"]

    def __len__(self) -> int:
        return len(self.sample_index)

    def _sample(self, index: int) -> tuple[list[np.ndarray], int, Words, Words | None]:
        """The sentences, the target length, the sample's stream, and that of its permuted spans."""
        at = self._position(index)
        first, end, target = self.sample_index[at].tolist()
        seed = self.seed + at
        sentences = self.data.read_sequences(first, end)
        return sentences, target, mt19937(seed), mt19937(~seed) if self.masking.permutation else None


def sentence_index(
    data: Data, documents: Documents | None, cache_dir: StrPath | None, **options: Any
) -> CachedArrays:
    """The `sentence_map` of these documents with these options, as "sample_index"."""
    documents = checked_documents(documents, data)
    chosen = repr(documents) if isinstance(documents, range) else array_digest(documents)
    build = partial(_build, data, documents, options)
    return cached_indices("sentences", data, [chosen, options], build, cache_dir)


def checked_documents(documents: Documents | None, data: Data) -> Documents:
    count = SampleDataset.splittable_count(data)
    if documents is None:
        documents = range(count)
    elif not isinstance(documents, range):
        documents = np.array(documents)
        if documents.ndim != 1 or (len(documents) and documents.dtype.kind not in "iu"):
            raise OptionError("documents must be a range or a flat array of document numbers")
    if not len(documents):
        raise OptionError(
            f"none of the {count} documents of {data.path_prefix} is in this split: "
            "give it a larger share, or more data"
        )
    ends = (
        (documents[0], documents[-1]) if isinstance(documents, range) else (documents.min(), documents.max())
    )
    for number in ends:
        if not 0 <= number < count:
            raise OptionError(f"there is no document {number} among the {count} of {data.path_prefix}")
    return documents


def _build(data: Data, documents: Documents, options: dict[str, Any]) -> Arrays:
    if isinstance(documents, range):
        documents = np.arange(documents.start, documents.stop, documents.step)
    firsts, lasts = data.document_indices[:-1][documents], data.document_indices[1:][documents]
    rows = sentence_map(firsts, lasts, data.sequence_lengths, **options)
    if len(rows) or not options["max_samples"]:
        return {"sample_index": rows}
    most = (lasts - firsts).max()
    if most == 0:
        cause = "they are all empty. Check the text key that the data was made with"
    elif most < options["min_sentences"]:
        cause = (
            "none has two sentences to pair. Preprocess with `split_sentences=True`, "
            "or pass `classification_head=False` (Megatron's --bert-no-binary-head)"
        )
    else:
        cause = (
            f"each one that has enough sentences has one of over {LONGEST_SENTENCE} tokens, "
            "and is left out. Split the text into shorter sentences"
        )
    raise OptionError(f"{len(documents)} documents of {data.path_prefix} give no samples: {cause}")


def masking_tokenizer(tokenizer: StrPath | Tokenizer | None, data: Data) -> Tokenizer:
    if tokenizer is None:
        name = recorded_tokenizer(data).name
        made_with = f" (the data was made with {name!r})" if name else ""
        raise OptionError(f"masking needs the whole vocabulary: pass tokenizer={made_with}")
    return checked_tokenizer(load_tokenizer(tokenizer), data)


def special_ids_of(tokenizer: Tokenizer, given: Mapping[str, int] | None, *needed: str) -> dict[str, Any]:
    ids = {role: getattr(tokenizer, role) for role in _ROLES}
    for role, value in (given or {}).items():
        if role not in ids:
            raise OptionError(f"special_ids has no role {role!r}: choose from {', '.join(_ROLES)}")
        ids[role] = whole_number(f"special_ids[{role!r}]", value, at_least=0, below=2**31)
    if missing := [role for role in needed if ids[role] is None]:
        example = ", ".join(f"{role!r}: ID" for role in missing)
        raise TokenizerError(
            f"tokenizer {tokenizer.name} has no {' or '.join(missing)} token: "
            f"use one that has, or pass special_ids={{{example}}}"
        )
    return ids


@lru_cache(maxsize=4)  # The datasets of a blend share one.
def vocabulary_of(tokenizer: Tokenizer, mask: int, cls: int | None, sep: int | None) -> Vocabulary:
    spellings = dict(sorted((value, token) for token, value in tokenizer.vocabulary().items()))
    return Vocabulary.of(spellings, mask=mask, cls_id=cls, sep_id=sep)


def padded(values: np.ndarray, length: int, filler: int) -> np.ndarray:
    row = np.empty(length, np.int64)
    row[: len(values)], row[len(values) :] = values, filler
    return row


def leading_ones(count: int, length: int) -> np.ndarray:
    row = np.zeros(length, np.int64)
    row[:count] = 1
    return row
