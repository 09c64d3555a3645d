"""Parses JSON Lines."""

import codecs
import json
import re
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import msgspec

from indexed.text.inputs.options import ReadOptions
from indexed.text.inputs.records import BadRecord, Records, Text, undecodable

_JSON_NAMES = {type(None): "null", bool: "true or false", float: "a number", dict: "an object"}
_JSON_NAMES |= {list: "a list", str: "a string"}
_FAST_PATH_ERRORS = (msgspec.MsgspecError, UnicodeError, RecursionError)


def _is_encodable(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _text_at(record: dict[str, Any], key: str) -> Text:
    if key not in record:
        present = ", ".join(repr(name[:40]) for name in list(record)[:20]) or "none"
        raise BadRecord(f"no key {key!r}; the keys are {present}; choose with --json-keys")
    value = record[key]
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, str):
            verb = "is" if item is value else "holds"
            raise BadRecord(f"{key!r} {verb} {_JSON_NAMES[type(item)]}, not text")
    return value


def _too_unusual(line: bytes) -> None:
    raise msgspec.DecodeError


class JsonLinesParser:
    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._fields = [f"field{number}" for number in range(len(options.keys))]
        self._decode: Callable[[bytes], Any] = _too_unusual
        # msgspec takes no key that JSON would have to escape.
        if not re.search(r'["\\\x00-\x1f\ud800-\udfff]', "".join(options.keys)):
            rename = dict(zip(self._fields, options.keys, strict=True))
            record = msgspec.defstruct("Record", [(name, Text) for name in rename], rename=rename, gc=False)
            self._decode = msgspec.json.Decoder(record).decode

    def __call__(self, lines: list[bytes]) -> Records:
        try:
            parsed = list(map(self._decode, lines))
        except _FAST_PATH_ERRORS:
            return Records.one_by_one(
                enumerate(lines), self._one, keys=len(self._fields), line_count=len(lines)
            )
        return Records(
            [list(map(attrgetter(name), parsed)) for name in self._fields], range(len(lines)), len(lines)
        )

    def _one(self, line: bytes) -> tuple[Text, ...] | None:
        # Files joined with `cat` have a BOM in the middle.
        line = line.removeprefix(codecs.BOM_UTF8)
        if not line or line.isspace():
            return None
        try:
            return msgspec.structs.astuple(self._decode(line))
        except _FAST_PATH_ERRORS:
            return self._as_megatron_reads(line)

    def _as_megatron_reads(self, line: bytes) -> tuple[Text, ...] | None:
        """Python's parser takes more than msgspec does, such as NaN, and explains itself better."""
        text = line.rstrip(b"\r\n").decode(errors="surrogateescape")
        if text.isspace():
            return None
        try:
            record = json.loads(text, parse_int=float)
        except json.JSONDecodeError as error:
            if not text.lstrip().startswith("{"):
                raise BadRecord("not a JSON object; for plain text, give --input-format text") from None
            is_cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
            cause = "the line is cut short" if is_cut else error.msg.removesuffix(" at")
            raise BadRecord(f"invalid JSON at column {error.colno}: {cause}") from None
        except RecursionError:
            raise BadRecord("JSON that is nested too deeply") from None
        if not isinstance(record, dict):
            raise BadRecord(f"expected a JSON object, found {_JSON_NAMES[type(record)]}")
        values = tuple(_text_at(record, key) for key in self._options.keys)
        for key, value in zip(self._options.keys, values, strict=True):
            if not _is_encodable(value if isinstance(value, str) else "".join(value)):
                if not _is_encodable(text):
                    raise undecodable(self._options.encoding)
                raise BadRecord(f"{key!r} holds half of a surrogate pair, which is not a character")
        return values
