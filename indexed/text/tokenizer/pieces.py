"""The SentencePiece family. Its members differ only in their special tokens."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from indexed.errors import TokenizerError
from indexed.text.tokenizer.base import PiecesBackend
from indexed.text.tokenizer.reference import Reference, digest, installed, read_file

YUAN_TOKENS = (
    *("<unk>", "<s>", "</s>", "<eod>", "<sep>", "<pad>", "<mask>", "<predict>"),
    *("<FIM_SUFFIX>", "<FIM_PREFIX>", "<FIM_MIDDLE>", "<commit_before>", "<commit_msg>", "<commit_after>"),
    *("<jupyter_start>", "<jupyter_text>", "<jupyter_code>", "<jupyter_output>", "<empty_output>"),
)


class SentencePiece(Reference):
    """A model file, and optionally special tokens: texts are cut at those, and each part is encoded alone."""

    def __init__(self, path: str) -> None:
        self.name = path
        self.library = installed("sentencepiece")
        self._model = read_file(path, "SentencePiece model")
        self._specials: dict[str, int] = {}
        self._trim_separator = False
        self.appended: dict[str, int] = {}
        self.recipe = [digest(self._model)]
        processor = self._processor
        self.vocab_size = processor.get_piece_size()
        self.bos, self.eos, self.pad = (
            None if value < 0 else value
            for value in (processor.bos_id(), processor.eos_id(), processor.pad_id())
        )
        self.eod = self.eos

    @cached_property
    def _processor(self) -> Any:
        import sentencepiece

        processor = sentencepiece.SentencePieceProcessor()
        try:
            processor.LoadFromSerializedProto(self._model)
        except (RuntimeError, OSError, ValueError) as error:
            raise TokenizerError(
                f"{self.name} is not a SentencePiece model. If it is a Llama 3 or other tiktoken vocabulary, "
                "pass the model's folder or its tokenizer.json"
            ) from error
        return processor

    @cached_property
    def _cutter(self) -> re.Pattern[str]:
        # Of two tokens that start at the same place, the one listed first wins.
        return re.compile("(" + "|".join(map(re.escape, self._specials)) + ")")

    def find(self, token: str) -> int | None:
        value = self._processor.piece_to_id(token)
        return value if self._processor.id_to_piece(value) == token else self.appended.get(token)

    def cut_at(self, tokens: Sequence[str], *, trim_separator: bool = False) -> None:
        """Make each token one id wherever it occurs. Those that the model lacks take the next free ids."""
        for token in tokens:
            if (value := self.find(token)) is None:
                value = self.appended[token] = self.vocab_size
                self.vocab_size += 1
            self._specials[token] = value
        self._trim_separator = trim_separator
        self.special_strings = tuple(self._specials)
        self.recipe = [self.recipe, list(tokens), trim_separator]

    def spelling(self, value: int | None, default: str) -> str:
        return default if value is None else self._processor.id_to_piece(value)

    def _encode(self, text: str) -> list[int]:
        encode = self._processor.encode
        if not self._specials:
            return encode(text)
        first, *rest = self._cutter.split(text)
        ids = encode(first)
        for position in range(0, len(rest), 2):
            part = encode(rest[position + 1])
            between_specials = position + 2 < len(rest)
            if self._trim_separator and between_specials and part[:1] == [self._processor.piece_to_id("▁")]:
                del part[0]
            ids += [self._specials[rest[position]], *part]
        return ids

    def backend(self) -> PiecesBackend:
        return PiecesBackend(self._model, self._specials, self._trim_separator)

    def _decode(self, ids: list[int]) -> str:
        return self._processor.decode(ids)

    def _spellings(self) -> dict[int, str]:
        return self._invisible

    @cached_property
    def _invisible(self) -> dict[int, str]:
        processor = self._processor
        controls = filter(processor.is_control, range(processor.get_piece_size()))
        specials = {value: token for token, value in self._specials.items()}
        return {value: processor.id_to_piece(value) for value in controls} | specials

    def _vocabulary(self) -> dict[str, int]:
        pieces = self._processor.id_to_piece(list(range(self._processor.get_piece_size())))
        return {piece: value for value, piece in enumerate(pieces)}


def plain(path: str, *, special_tokens: Sequence[str]) -> SentencePiece:
    tokenizer = SentencePiece(path)
    if special_tokens:
        tokenizer.cut_at(special_tokens, trim_separator=True)
    return _with_sentinels(tokenizer)


def with_bert_tokens(path: str, *, special_tokens: Sequence[str]) -> SentencePiece:
    """The older generation's SentencePieceTokenizer."""
    tokenizer = SentencePiece(path)
    roles = {role: f"<{role.upper()}>" for role in ("cls", "sep", "eod", "mask")}
    for role in ("pad", "bos", "eos"):
        roles[role] = tokenizer.spelling(getattr(tokenizer, role), f"<{role.upper()}>")
    tokenizer.cut_at([*roles.values(), *special_tokens])
    for role, token in roles.items():
        setattr(tokenizer, role, tokenizer.find(token))
    return _with_sentinels(tokenizer)


def yuan(path: str, *, special_tokens: Sequence[str]) -> SentencePiece:
    tokenizer = SentencePiece(path)
    tokenizer.cut_at([*YUAN_TOKENS, *special_tokens])
    tokenizer.eod = tokenizer.eos = tokenizer.find("<eod>")
    tokenizer.sep, tokenizer.pad, tokenizer.mask = map(tokenizer.find, ("<sep>", "<pad>", "<mask>"))
    return _with_sentinels(tokenizer)


def _with_sentinels(tokenizer: SentencePiece) -> SentencePiece:
    while (value := tokenizer.find(f"<extra_id_{len(tokenizer.sentinels)}>")) is not None:
        tokenizer.sentinels += (value,)
    return tokenizer
