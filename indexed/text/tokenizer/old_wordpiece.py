"""The older Megatron's WordPiece, which finds words by the running Python's Unicode tables."""

import string
import unicodedata
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from indexed.text.tokenizer.base import JsonBackend
from indexed.text.tokenizer.facts import Facts
from indexed.text.tokenizer.serialized import SerializedTokenizer, rebuild

_IDEOGRAPHS = (
    range(0x3400, 0x4DC0),
    range(0x4E00, 0xA000),
    range(0xF900, 0xFB00),
    range(0x20000, 0x2A6E0),
    range(0x2A700, 0x2CEB0),
    range(0x2F800, 0x2FA20),
)


class OldWordPiece(SerializedTokenizer):
    """Python finds the words and the library cuts them up."""

    def __init__(self, name: str, facts: Facts, *, lowercase: bool, add_special_tokens: bool) -> None:
        super().__init__(name, facts, add_special_tokens=add_special_tokens)
        self._lowercase = lowercase
        self.recipe = [*self.recipe, unicodedata.unidata_version]

    def backend(self) -> JsonBackend:
        # Python lowercases this letter by its place in the word.
        reference_only = ("Σ",) if self._lowercase else ()
        return replace(super().backend(), normalize=self.normalize, reference_only=reference_only)

    @cached_property
    def _built(self) -> Any:
        from tokenizers.pre_tokenizers import WhitespaceSplit

        built = rebuild(self.json)
        built.normalizer = None
        built.pre_tokenizer = WhitespaceSplit()
        return built

    def normalize(self, text: str) -> str:
        visible = text.translate(_BEFORE_CASE)
        if not self._lowercase:
            return visible.translate(_CASED)
        return unicodedata.normalize("NFD", visible.lower()).translate(_UNCASED)


class _Table(dict[int, str]):
    """A table for `str.translate` that asks `rule` about each character once."""

    def __init__(self, rule: Callable[[str], str]) -> None:
        self._rule = rule

    def __missing__(self, code: int) -> str:
        return self.setdefault(code, self._rule(chr(code)))


def _before_case(character: str) -> str:
    if character in "\t\n\r":
        return " "
    if character == "\ufffd" or unicodedata.category(character) in ("Cc", "Cf"):
        return ""
    if any(ord(character) in block for block in _IDEOGRAPHS):
        return f" {character} "
    return " " if character.isspace() else character


def _cased(character: str) -> str:
    stands_alone = character in string.punctuation or unicodedata.category(character)[0] == "P"
    return f" {character} " if stands_alone else character


def _uncased(character: str) -> str:
    return "" if unicodedata.category(character) == "Mn" else _cased(character)


_BEFORE_CASE, _CASED, _UNCASED = map(_Table, (_before_case, _cased, _uncased))
