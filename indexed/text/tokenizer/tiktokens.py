"""Tokenizers run by tiktoken: Megatron's JSON list of ranks, and GPT-NeoX's named encodings."""

import json
from base64 import b64decode
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from indexed.errors import InputError, MissingDependencyError, OptionError, TokenizerError
from indexed.text.tokenizer.base import RanksBackend
from indexed.text.tokenizer.reference import Reference, digest, installed, read_file, sentinels_in

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
PATTERNS = {
    "v1": rf"{_LEAD}+\p{{L}}+|\p{{N}}|{_SYMBOLS}+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
    "v2": rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SYMBOLS}[\r\n/]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
}

_OLD_SPECIALS = ("<unk>", "<s>", "</s>")
_NEW_SPECIALS = (*_OLD_SPECIALS, "<mask>", "<pad>", "<cls>", "<sep>")
_ROLES = {"bos": "<s>", "eos": "</s>", "eod": "</s>"} | {r: f"<{r}>" for r in ("mask", "pad", "cls", "sep")}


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
        self.vocab_size = self._encoding.n_vocab
        self.eod = self.eos = self._encoding.eot_token
        self.special_strings = tuple(sorted(self._encoding.special_tokens_set))
        self.library = installed("tiktoken")
        self.recipe = ["tiktoken", name]

    def _encode(self, text: str) -> list[int]:
        for token in self.special_strings:
            if token in text:
                raise InputError(f"the text contains {token}, which TiktokenTokenizer does not allow")
        return self._encoding.encode_ordinary(text)

    def backend(self) -> RanksBackend:
        encoding = self._encoding
        ranks = {token: encoding.encode_single_token(token) for token in encoding.token_byte_values()}
        return RanksBackend(ranks, encoding._pat_str, {}, reference_only=self.special_strings)


class RankFile(_Tiktoken):
    """Special tokens take the first `reserved` ids, and the ranks follow."""

    def __init__(
        self,
        path: str,
        *,
        pattern: str,
        vocab_size: int,
        reserved: int,
        special_tokens: Sequence[str],
        legacy: bool,
    ) -> None:
        _tiktoken()
        required = _OLD_SPECIALS if legacy else _NEW_SPECIALS
        named = tuple(special_tokens) or required
        if pattern not in PATTERNS:
            raise OptionError(f"`tiktoken_pattern` must be v1 or v2, not {pattern!r}")
        if not set(required) <= set(named) or len(set(named)) < len(named):
            raise OptionError(f"`special_tokens` must be distinct and include {' '.join(required)}")
        if not len(named) <= reserved <= vocab_size - 256:
            raise OptionError(
                f"`tiktoken_num_special_tokens={reserved}` must cover the {len(named)} named tokens, "
                f"and leave 256 ids of `vocab_size={vocab_size}` for bytes"
            )
        content = read_file(path, "tiktoken vocabulary")
        self.name, self.vocab_size, self.library = path, vocab_size, installed("tiktoken")
        self._tokens = _ranked_tokens(path, content, reserved, vocab_size)
        self._pattern = PATTERNS[pattern]
        self.special_strings = (*named, *(f"<SPECIAL_{number}>" for number in range(len(named), reserved)))
        self.specials_are_plain_text = legacy
        self._specials = {token: value for value, token in enumerate(self.special_strings)}
        for role, token in _ROLES.items():
            setattr(self, role, self._specials.get(token))
        self.sentinels = sentinels_in(self._specials)
        self.recipe = [digest(content), pattern, named, reserved, legacy]

    @cached_property
    def _encoding(self) -> Any:
        return _tiktoken().Encoding(
            self.name, pat_str=self._pattern, mergeable_ranks=self._ranks(), special_tokens=self._specials
        )

    def _ranks(self) -> dict[bytes, int]:
        return {token: value for value, token in enumerate(self._tokens, len(self._specials))}

    def backend(self) -> RanksBackend:
        return RanksBackend(
            self._ranks(), self._pattern, {} if self.specials_are_plain_text else self._specials
        )

    def _encode(self, text: str) -> list[int]:
        # Allowing special tokens costs a copy of all of them on every call.
        if self.specials_are_plain_text or not any(start in text for start in self._special_starts):
            return self._encoding.encode(text, disallowed_special=())
        return self._encoding.encode(text, allowed_special="all")

    @cached_property
    def _special_starts(self) -> set[str]:
        return {token[:4] for token in self.special_strings}


def _ranked_tokens(path: str, content: bytes, reserved: int, vocab_size: int) -> list[bytes]:
    try:
        entries = json.loads(content)[: vocab_size - reserved]
        tokens = [b64decode(entry["token_bytes"]) for entry in entries]
        in_order = [entry["rank"] for entry in entries] == list(range(len(entries)))
    except (ValueError, TypeError, KeyError) as error:
        raise TokenizerError(f"{path} is not a JSON list of objects with rank and token_bytes") from error
    if not in_order or len(set(tokens)) < len(tokens) or tokens[:256] != [bytes([n]) for n in range(256)]:
        raise TokenizerError(f"{path} must list distinct tokens by rank, beginning with the 256 bytes")
    if reserved + len(tokens) < vocab_size:
        raise OptionError(
            f"{path} has too few tokens for a vocabulary of {vocab_size}: "
            f"pass `vocab_size={reserved + len(tokens)}`"
        )
    return tokens
