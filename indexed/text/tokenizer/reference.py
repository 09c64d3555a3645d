"""What the built-in tokenizers share: identity, pickling, errors, and tokens appended to a vocabulary."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any, cast

from indexed.errors import InputError, TokenizerError
from indexed.storage.cache import content_key
from indexed.text.tokenizer.base import Encoded, Tokenizer
from indexed.text.tokenizer.facts import installed as installed
from indexed.text.tokenizer.files import Payload
from indexed.tokenizer_identity import TokenizerIdentity

ROLES = ("eod", "bos", "eos", "pad", "cls", "sep", "mask")


class Reference(Tokenizer):
    """Subclasses keep library objects in cached properties, which are built on use and never pickled."""

    type: str
    library: str
    arguments: dict[str, Any]  # What `load_tokenizer` needs to load it again.
    recipe: Any  # JSON that covers whatever decides the ids of a text.
    appended: Mapping[str, int] = {}  # Tokens that the library's own vocabulary lacks.
    cautions: tuple[str, ...] = ()  # Those of the notes that cannot wait for the end of a job.
    # The library takes many times a text's size and aborts when memory runs out, so a batch has a limit.
    longest_text_bytes = 16 << 20
    _payload: Payload | None = None
    _stays_on_this_machine = False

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
        except BaseException as error:
            # The Rust libraries raise plain Exception, and for a panic a class that cannot be imported.
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                raise
            raise InputError(
                f"tokenizer {self.name} cannot encode this text: {_cause(text, error)}"
            ) from error

    def encode_batch(self, texts: Sequence[str]) -> Encoded:
        return Encoded.from_lists([self.encode(self._within_limit(text)) for text in texts])

    def _within_limit(self, text: str) -> str:
        limit = self.longest_text_bytes
        if 4 * len(text) > limit and len(text[: limit + 1].encode(errors="replace")) > limit:
            raise InputError(
                f"the text is too long for {self.library}, which is given at most {limit >> 20} MiB in "
                "one piece because it needs many times that in memory: split the text"
            )
        return text

    def read_special_tokens_as_text(self) -> None:
        """From now on, no text gives the id of a special token. This is for a tokenizer that is new."""
        if self.special_strings and not self.specials_are_plain_text:
            self.specials_are_plain_text = True
            self.recipe = [self.recipe, "special tokens as text"]

    def _refuse_if_reached(self, tokens: Sequence[str]) -> None:
        if tokens:
            raise TokenizerError(
                f"`special_tokens_as_text=True` cannot work with {self.name}: its model gives the id of "
                f"{tokens[0]!r} for plain text too"
            )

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

    def remember_arguments(self, arguments: dict[str, Any]) -> None:
        """Whoever holds the payload needs them, in case the cache loses it."""
        self.arguments = arguments

    def _read_payload(self) -> bytes:
        own = cast(Payload, self._payload)
        if (content := own.read()) is not None:
            return content
        from indexed.text.tokenizer.load import load_tokenizer

        # The cache was emptied. Loading fills it again.
        plain: dict[str, Any] = {**self.arguments, "add_bos": None, "special_tokens_as_text": False}
        again = load_tokenizer(**plain)
        payload = getattr(again, "_inner", again)._payload  # type: ignore[union-attr]
        if payload.digest != own.digest or (content := payload.read()) is None:
            raise TokenizerError(f"{self.name} has changed since it was loaded: load it again")
        return content

    def for_this_machine(self) -> "Reference":
        """A copy whose pickle is small, since it refers to this machine's cache."""
        light = object.__new__(type(self))
        vars(light).update(vars(self), _stays_on_this_machine=True)
        if self._payload is not None and self._payload.exists():
            light._payload = replace(self._payload, content=None)
        return light

    def __getstate__(self) -> dict[str, Any]:
        state = {
            key: value
            for key, value in vars(self).items()
            if not isinstance(getattr(type(self), key, None), cached_property)
        }
        if self._payload is not None and not self._stays_on_this_machine:
            state["_payload"] = Payload(self._payload.digest, content=self._read_payload())
        return state

    def __repr__(self) -> str:
        return f"<{self.type} tokenizer {self.name!r}, {self.vocab_size} ids>"


def _cause(text: str, error: BaseException) -> str:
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
