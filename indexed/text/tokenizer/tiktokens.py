"""Tokenizers run by tiktoken: a vocabulary of ranks from a file, and GPT-NeoX's named encodings."""

import unicodedata
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import count
from typing import Any

import msgspec

from indexed.errors import InputError, MissingDependencyError, TokenizerError
from indexed.text.tokenizer.base import RanksBackend
from indexed.text.tokenizer.facts import Facts, installed, remembered_facts
from indexed.text.tokenizer.files import Payload
from indexed.text.tokenizer.presets import PATTERNS as PATTERNS
from indexed.text.tokenizer.reference import Reference, sentinels_in


def _tiktoken() -> Any:
    try:
        import tiktoken
    except ImportError as error:
        raise MissingDependencyError.of("tiktoken", "This tokenizer type") from error
    return tiktoken


class _Tiktoken(Reference):
    @cached_property
    def _encoding(self) -> Any:
        try:
            return _tiktoken().get_encoding(self.name)
        except (ValueError, OSError) as error:
            raise TokenizerError(f"cannot load the tiktoken encoding {self.name!r}: {error}") from error

    def _decode(self, ids: list[int]) -> str:
        return self._encoding.decode(ids)

    def _vocabulary(self) -> dict[str, int]:
        encoding = self._encoding
        tokens = [*encoding.token_byte_values(), *(token.encode() for token in encoding.special_tokens_set)]
        # Tokens that are parts of characters stay distinct this way.
        return {
            token.decode(errors="surrogateescape"): encoding.encode_single_token(token) for token in tokens
        }


class NamedEncoding(_Tiktoken):
    def __init__(self, name: str) -> None:
        self.name = name
        facts = remembered_facts(name, "tiktoken", ["encoding", name], self._facts)
        self.vocab_size = facts["vocab_size"]
        self.eod = self.eos = facts["eod"]
        self.special_strings = tuple(facts["special_strings"])
        self.library = installed("tiktoken")
        self.recipe = ["tiktoken", name]

    def _facts(self) -> Facts:
        encoding = self._encoding
        specials = sorted(encoding.special_tokens_set)
        return {"vocab_size": encoding.n_vocab, "eod": encoding.eot_token, "special_strings": specials}

    def _refused(self) -> tuple[str, ...]:
        return () if self.specials_are_plain_text else self.special_strings

    def _encode(self, text: str) -> list[int]:
        for token in self._refused():
            if token in text:
                raise InputError(
                    f"the text contains {token}, which TiktokenTokenizer allows only with "
                    "`special_tokens_as_text=True`"
                )
        return self._encoding.encode_ordinary(text)

    def backend(self) -> RanksBackend:
        encoding = self._encoding
        ranks = {token: encoding.encode_single_token(token) for token in encoding.token_byte_values()}
        return RanksBackend(ranks, encoding._pat_str, {}, reference_only=self._refused())


class RankFile(_Tiktoken):
    """Ranks and special tokens, each with consecutive ids. The payload lists the ranks' tokens."""

    composes = False  # Whether a text is put in NFC first.
    _ranks_first = False

    def __init__(
        self,
        name: str,
        facts: Facts,
        pattern: str,
        specials: Sequence[str],
        roles: Mapping[str, str],
        *,
        ranks_first: bool,
    ) -> None:
        self.name, self.library = name, installed("tiktoken")
        self.vocab_size = facts["ranks"] + len(specials)
        self._payload, self._pattern, self._ranks_first = facts["payload"], pattern, ranks_first
        self.special_strings = tuple(specials)
        self._specials = dict(zip(specials, count(facts["ranks"] if ranks_first else 0)))
        for role, token in roles.items():
            setattr(self, role, self._specials.get(token))
        self.sentinels = sentinels_in(self._specials)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_tokens" in state:  # As release 0.1.0 pickled it.
            state["_payload"] = Payload.in_memory(msgspec.msgpack.encode(state.pop("_tokens")))
        vars(self).update(state)

    @cached_property
    def _encoding(self) -> Any:
        return _tiktoken().Encoding(
            self.name, pat_str=self._pattern, mergeable_ranks=self._ranks(), special_tokens=self._specials
        )

    def _ranks(self) -> dict[bytes, int]:
        tokens = msgspec.msgpack.decode(self._read_payload())
        return dict(zip(tokens, count(0 if self._ranks_first else len(self._specials))))

    def backend(self) -> RanksBackend:
        specials = {} if self.specials_are_plain_text else self._specials
        return RanksBackend(self._ranks(), self._pattern, specials, self.normalize if self.composes else None)

    def normalize(self, text: str) -> str:
        return unicodedata.normalize("NFC", text) if self.composes else text

    def _encode(self, text: str) -> list[int]:
        text = self.normalize(text)
        # Allowing special tokens costs a copy of all of them on every call.
        if self.specials_are_plain_text or not any(start in text for start in self._special_starts):
            return self._encoding.encode(text, disallowed_special=())
        return self._encoding.encode(text, allowed_special="all")

    @cached_property
    def _special_starts(self) -> set[str]:
        return {token[:4] for token in self.special_strings}
