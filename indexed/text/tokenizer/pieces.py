"""The SentencePiece family. Its members differ only in their special tokens."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from indexed.errors import TokenizerError
from indexed.text.tokenizer.base import PiecesBackend
from indexed.text.tokenizer.facts import Facts, installed, remembered_facts
from indexed.text.tokenizer.files import Payload, TokenizerFile
from indexed.text.tokenizer.presets import PRESETS
from indexed.text.tokenizer.reference import Reference

# Yuan's <eod> takes the place of </s>, which is plain text.
YUAN_TOKENS = (
    *("<unk>", "<s>", "<eod>", "<sep>", "<pad>", "<mask>", "<predict>"),
    *("<FIM_SUFFIX>", "<FIM_PREFIX>", "<FIM_MIDDLE>", "<commit_before>", "<commit_msg>", "<commit_after>"),
    *("<jupyter_start>", "<jupyter_text>", "<jupyter_code>", "<jupyter_output>", "<empty_output>"),
)
YUAN_TOKENS_OF_0_1_0 = (*YUAN_TOKENS[:2], "</s>", *YUAN_TOKENS[2:])


class SentencePiece(Reference):
    """A model file, and optionally special tokens: texts are cut at those, and each part is encoded alone."""

    _made_controls: tuple[str, ...] = ()

    def __init__(self, path: str) -> None:
        self.name = path
        self.library = installed("sentencepiece")
        file = TokenizerFile(path, "SentencePiece model")
        facts = remembered_facts(path, "sentencepiece", file.digest, lambda: self._facts(file.read()))
        self._payload = facts["payload"]
        self._bracketed: dict[str, int] = facts["bracketed"]
        self._specials: dict[str, int] = {}
        self._trim_separator = False
        self.appended: dict[str, int] = {}
        self.recipe = [file.digest]
        self.vocab_size = facts["size"]
        self.bos, self.eos, self.pad = (None if value < 0 else value for value in facts["roles"])
        self.eod = self.eos

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_model" in state:  # As release 0.1.0 pickled it.
            state["_payload"] = Payload.in_memory(state.pop("_model"))
        vars(self).update(state)

    def _facts(self, model: bytes) -> Facts:
        processor = self._load(model)
        pieces = processor.id_to_piece(list(range(processor.get_piece_size())))
        return {
            "payload": model,
            "size": len(pieces),
            "roles": [processor.bos_id(), processor.eos_id(), processor.pad_id()],
            "bracketed": {piece: value for value, piece in enumerate(pieces) if _is_bracketed(piece)},
        }

    def _model(self) -> bytes:
        return _with_controls(self._read_payload(), self._made_controls)

    @cached_property
    def _processor(self) -> Any:
        return self._load(self._model())

    def _load(self, model: bytes) -> Any:
        import sentencepiece

        processor = sentencepiece.SentencePieceProcessor()
        try:
            processor.LoadFromSerializedProto(model)
        except (RuntimeError, OSError, ValueError) as error:
            raise TokenizerError(
                f"{self.name} is not a SentencePiece model. If it is a Llama 3 or other tiktoken vocabulary, "
                f"pass it with `preset` ({', '.join(PRESETS)}) and no `type`, or pass its tokenizer.json"
            ) from error
        return processor

    def read_special_tokens_as_text(self) -> None:
        roles = {self.eod, self.bos, self.eos, self.pad, *self.sentinels}
        named = (token for token, value in self._bracketed.items() if value in roles)
        tokens = tuple(dict.fromkeys([*self.special_strings, *named]))
        model = self._read_payload()
        # The model itself matches its user-defined symbols in a text, and never its control symbols.
        self._made_controls = tuple(token for token in tokens if _user_defined(token).search(model))
        vars(self).pop("_processor", None)
        if self._specials or self._made_controls:
            self.special_strings, self.specials_are_plain_text = tokens, True
            self.recipe = [self.recipe, "special tokens as text", self._made_controls]
        processor = self._processor
        ids = {token: processor.piece_to_id(token) for token in tokens}
        self._refuse_if_reached(
            [
                token
                for token, value in ids.items()
                if value != processor.unk_id() and value in processor.encode(f"{token} a{token}")
            ]
        )

    def _cuts(self) -> dict[str, int]:
        return {} if self.specials_are_plain_text else self._specials

    @cached_property
    def _cutter(self) -> re.Pattern[str]:
        # Of two tokens that start at the same place, the one listed first wins.
        return re.compile("(" + "|".join(map(re.escape, self._specials)) + ")")

    def find(self, token: str) -> int | None:
        if _is_bracketed(token):
            return self._bracketed.get(token, self.appended.get(token))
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
        if value is None:
            return default
        known = (token for token, each in self._bracketed.items() if each == value)
        return next(known, None) or self._processor.id_to_piece(value)

    def _encode(self, text: str) -> list[int]:
        encode = self._processor.encode
        if not self._cuts():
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
        return PiecesBackend(self._model(), self._cuts(), self._trim_separator)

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


def _is_bracketed(token: str) -> bool:
    """Nearly every special token is, and few other pieces are, so the cached facts list these."""
    return token.startswith(("<", "[")) and token.endswith((">", "]"))


def _user_defined(token: str) -> re.Pattern[bytes]:
    """A piece in a model file: its spelling, its score and, in the last byte, the type USER_DEFINED."""
    spelling = token.encode()
    size = len(spelling)
    varint = bytes([size] if size < 128 else [size & 127 | 128, size >> 7])
    return re.compile(b"(" + re.escape(b"\n" + varint + spelling) + rb"(?:\x15.{4})?\x18)\x04", re.DOTALL)


def _with_controls(model: bytes, tokens: Sequence[str]) -> bytes:
    """`model` with these user-defined symbols as control symbols."""
    for token in tokens:
        model = _user_defined(token).sub(b"\\1\x03", model)
    return model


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


def yuan(path: str, *, special_tokens: Sequence[str], own: Sequence[str] = YUAN_TOKENS) -> SentencePiece:
    tokenizer = SentencePiece(path)
    tokenizer.cut_at([*own, *special_tokens])
    tokenizer.eod = tokenizer.eos = tokenizer.find("<eod>")
    tokenizer.sep, tokenizer.pad, tokenizer.mask = map(tokenizer.find, ("<sep>", "<pad>", "<mask>"))
    return _with_sentinels(tokenizer)


def _with_sentinels(tokenizer: SentencePiece) -> SentencePiece:
    while (value := tokenizer.find(f"<extra_id_{len(tokenizer.sentinels)}>")) is not None:
        tokenizer.sentinels += (value,)
    return tokenizer
