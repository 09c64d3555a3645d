"""What the built-in tokenizers share: identity, pickling, errors, and tokens appended to a vocabulary."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from functools import cache, cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import xxhash

from indexed.errors import InputError, MissingFileError, TokenizerError
from indexed.storage.cache import content_key
from indexed.text.tokenizer.base import Tokenizer
from indexed.tokenizer_identity import TokenizerIdentity

ROLES = ("eod", "bos", "eos", "pad", "cls", "sep", "mask")
MAX_FILE_BYTES = 256 << 20


class Reference(Tokenizer):
    """Subclasses keep library objects in cached properties, which are built on use and never pickled."""

    type: str
    library: str
    arguments: dict[str, Any]  # What `load_tokenizer` needs to load it again.
    recipe: Any  # JSON that covers whatever decides the ids of a text.
    appended: Mapping[str, int] = {}  # Tokens that the library's own vocabulary lacks.

    @abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def _vocabulary(self) -> dict[str, int]: ...

    def encode(self, text: str) -> list[int]:
        try:
            return self._encode(text)
        except (InputError, TokenizerError, MemoryError):
            raise
        except Exception as error:  # The Rust libraries raise plain Exception.
            raise InputError(
                f"tokenizer {self.name} cannot encode this text: {_cause(text, error)}"
            ) from error

    def decode(self, ids: Iterable[int]) -> str:
        values, spellings = self._checked(ids), self._spellings()
        if spellings.keys().isdisjoint(values):
            return self._decode(values) if values else ""
        return "".join(
            "".join(map(spellings.__getitem__, run)) if spelled else self._decode(list(run))
            for spelled, run in groupby(values, spellings.__contains__)
        )

    def vocabulary(self) -> dict[str, int]:
        return {**self._vocabulary(), **self.appended}

    def describe(self) -> TokenizerIdentity:
        return TokenizerIdentity(
            name=self.name,
            type=self.type,
            hash=content_key([self.recipe, self.vocab_size, self.eod, self.leading_ids, self.trailing_ids]),
            vocab_size=self.vocab_size,
            special_ids={role: value for role in ROLES if (value := getattr(self, role)) is not None},
            library=self.library,
            requested_revision=self.requested_revision,
            revision=self.revision,
            arguments=self.arguments,
        )

    def _spellings(self) -> dict[int, str]:
        """The ids that the library would not show when decoding."""
        return {value: token for token, value in self.appended.items()}

    def _id_limit(self) -> int:
        return self.vocab_size

    def _checked(self, ids: Iterable[int]) -> list[int]:
        values = list(map(int, ids))
        for value in (min(values), max(values)) if values else ():
            if not 0 <= value < self._id_limit():
                raise TokenizerError(
                    f"id {value} is not in {self.name}: was the data made with another tokenizer?"
                )
        return values

    def __getstate__(self) -> dict[str, Any]:
        return {
            key: value
            for key, value in vars(self).items()
            if not isinstance(getattr(type(self), key, None), cached_property)
        }

    def __repr__(self) -> str:
        return f"<{self.type} tokenizer {self.name!r}, {self.vocab_size} ids>"


def _cause(text: str, error: Exception) -> str:
    try:
        str(text).encode()
    except UnicodeEncodeError as bad:
        return f"character {bad.start} is half of a surrogate pair ({text[bad.start]!a})"
    return str(error)


def sentinel_names(count: int) -> list[str]:
    return [f"<extra_id_{number}>" for number in range(count)]


def sentinels_in(vocabulary: Mapping[str, int]) -> tuple[int, ...]:
    found: list[int] = []
    while (value := vocabulary.get(f"<extra_id_{len(found)}>")) is not None:
        found.append(value)
    return tuple(found)


def read_file(path: str | Path, what: str) -> bytes:
    file = Path(path)
    if not file.is_file():
        raise MissingFileError(f"the {what} {file} " + ("is a folder" if file.is_dir() else "does not exist"))
    if file.stat().st_size > MAX_FILE_BYTES:
        raise TokenizerError(f"{file} is over {MAX_FILE_BYTES >> 20} MiB, too large to be a {what}")
    content = file.read_bytes()
    if content.startswith(b"version https://git-lfs"):
        raise TokenizerError(f"{file} is a Git LFS pointer, not the {what} itself: run `git lfs pull`")
    return content


def digest(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


@cache
def installed(library: str) -> str:
    """A library's name and version, without importing it."""
    from importlib.metadata import version

    return f"{library} {version(library)}"
