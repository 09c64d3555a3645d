"""The vocabularies that tiktoken runs: Megatron's JSON list, Tekken's JSON, and lines of token and rank."""

import json
import re
import unicodedata
from base64 import b64decode
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from indexed.errors import OptionError, TokenizerError
from indexed.storage.cache import remembered
from indexed.text.tokenizer.facts import Facts, location, remembered_facts
from indexed.text.tokenizer.files import TokenizerFile
from indexed.text.tokenizer.presets import PATTERNS, PRESETS, TEKKEN_TOKENS
from indexed.text.tokenizer.tiktokens import RankFile

_OLD_SPECIALS = ("<unk>", "<s>", "</s>")
_NEW_SPECIALS = (*_OLD_SPECIALS, "<mask>", "<pad>", "<cls>", "<sep>")
_ROLES = {"bos": "<s>", "eos": "</s>", "eod": "</s>"} | {r: f"<{r}>" for r in ("mask", "pad", "cls", "sep")}


def has_rank_lines(file: TokenizerFile) -> bool:
    return re.match(rb"[A-Za-z0-9+/]+=* \d+\r?\n", file.start) is not None


def is_tekken(file: TokenizerFile) -> bool:
    # As a key, since a token of that spelling would be followed by a number, or by no colon.
    marks = re.compile(rb'"token_bytes"\s*:\s*"'), re.compile(rb'"config"\s*:\s*\{')

    def search() -> bool:
        content = file.read()
        return all(mark.search(content) for mark in marks)

    return remembered("tekken", file.digest, search)


def from_megatron_json(
    path: str, *, pattern: str, vocab_size: int, reserved: int, special_tokens: Sequence[str], legacy: bool
) -> RankFile:
    location("tiktoken")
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
    file = TokenizerFile(path, "tiktoken vocabulary")

    def compute() -> Facts:
        tokens = _listed_tokens(path, lambda: json.loads(file.read())[: vocab_size - reserved])
        if reserved + len(tokens) < vocab_size:
            raise OptionError(
                f"{path} has too few tokens for a vocabulary of {vocab_size}: "
                f"pass `vocab_size={reserved + len(tokens)}`"
            )
        return _facts(tokens)

    facts = remembered_facts(path, "tiktoken", ["list", file.digest, vocab_size - reserved], compute)
    tokenizer = RankFile(path, facts, PATTERNS[pattern], _filled(named, reserved), _ROLES, ranks_first=False)
    tokenizer.specials_are_plain_text = legacy
    tokenizer.recipe = [file.digest, pattern, named, reserved, legacy]
    return tokenizer


def from_tekken(path: str) -> RankFile:
    file = TokenizerFile(path, "Tekken file")

    def compute() -> Facts:
        try:
            saved = msgspec.json.decode(file.read())
            config = saved["config"]
            size, reserved = config["default_vocab_size"], config["default_num_special_tokens"]
            pattern, named = config["pattern"], _tekken_specials(path, saved)
        except (ValueError, TypeError, KeyError) as error:
            raise TokenizerError(f"{path} is not a Tekken file: {error!r}") from error
        tokens = _listed_tokens(path, lambda: saved["vocab"][: size - reserved])
        if len(tokens) != size - reserved or len(set(_filled(named, reserved))) != reserved:
            raise TokenizerError(
                f"{path} must hold {size - reserved} ranks and at most {reserved} distinct special tokens"
            )
        location("tiktoken")
        from tiktoken import Encoding

        Encoding(path, pat_str=pattern, mergeable_ranks={b"a": 0}, special_tokens={})  # Checks the pattern.
        return _facts(tokens) | {"pattern": pattern, "named": named, "reserved": reserved}

    facts = remembered_facts(path, "tiktoken", ["tekken", file.digest], compute)
    specials = _filled(facts["named"], facts["reserved"])
    tokenizer = RankFile(path, facts, facts["pattern"], specials, _ROLES, ranks_first=False)
    tokenizer.specials_are_plain_text = True
    tokenizer.recipe = ["tekken", file.digest]
    return tokenizer


def from_rank_lines(path: str, preset_name: str | None) -> RankFile:
    if preset_name is None:
        raise TokenizerError(
            f"{path} is not a SentencePiece model or a tokenizer.json but a tiktoken rank file, which holds "
            f"neither its pattern nor its special tokens: give `preset` as one of {', '.join(PRESETS)}"
        )
    if preset_name not in PRESETS:
        raise OptionError(f"`preset` must be one of {', '.join(PRESETS)}, not {preset_name!r}")
    preset, file = PRESETS[preset_name], TokenizerFile(path, "rank file")
    facts = remembered_facts(
        path, "tiktoken", ["lines", file.digest], lambda: _facts(_tokens_on_lines(path, file.read()))
    )
    # Any other size is a vocabulary that was trained or extended with the same pattern.
    for name, other in PRESETS.items():
        if name != preset_name and other.ranks == facts["ranks"]:
            raise OptionError(
                f"{path} has the {other.ranks:,} ranks of `preset={name!r}`, "
                f"and `preset={preset_name!r}` is for a file of {preset.ranks:,}"
            )
    tokenizer = RankFile(path, facts, preset.pattern, preset.special_tokens(), preset.roles, ranks_first=True)
    tokenizer.specials_are_plain_text, tokenizer.composes = preset.specials_are_plain_text, preset.composes
    tokenizer.recipe = [file.digest, preset_name, unicodedata.unidata_version if preset.composes else None]
    return tokenizer


def _facts(tokens: list[bytes]) -> Facts:
    return {"ranks": len(tokens), "payload": msgspec.msgpack.encode(tokens)}


def _filled(named: Sequence[str], reserved: int) -> list[str]:
    return [*named, *(f"<SPECIAL_{number}>" for number in range(len(named), reserved))]


def _tekken_specials(path: str, saved: dict[str, Any]) -> list[str]:
    if (entries := saved.get("special_tokens")) is None:
        if int(str(saved["config"]["version"]).removeprefix("v")) > 7:
            raise TokenizerError(f"{path} lists no special tokens, as a Tekken file after version 7 must")
        return list(TEKKEN_TOKENS)
    if [entry["rank"] for entry in entries] != list(range(len(entries))):
        raise TokenizerError(f"{path} must list its special tokens by rank, from 0")
    return [entry["token_str"] for entry in entries]


def _listed_tokens(path: str, read_entries: Callable[[], Any]) -> list[bytes]:
    try:
        entries = read_entries()
        tokens = [b64decode(entry["token_bytes"]) for entry in entries]
        in_order = [entry["rank"] for entry in entries] == list(range(len(entries)))
    except (ValueError, TypeError, KeyError) as error:
        raise TokenizerError(f"{path} is not a JSON list of objects with rank and token_bytes") from error
    if not in_order or len(set(tokens)) < len(tokens) or tokens[:256] != [bytes([n]) for n in range(256)]:
        raise TokenizerError(f"{path} must list distinct tokens by rank, beginning with the 256 bytes")
    return tokens


def _tokens_on_lines(path: str, content: bytes) -> list[bytes]:
    ranked = []
    for number, line in enumerate(content.splitlines(), 1):
        try:
            if line.strip():
                token, rank = line.split()
                ranked.append((int(rank), b64decode(token, validate=True)))
        except ValueError:
            raise TokenizerError(f"{path}:{number} is not a token in base64 and its rank") from None
    ranked.sort()
    tokens = [token for _, token in ranked]
    distinct = set(tokens)
    if [rank for rank, _ in ranked] != list(range(len(distinct))):
        raise TokenizerError(f"{path} must give distinct tokens the ranks from 0 up, with no gap")
    if not all(bytes([value]) in distinct for value in range(256)):
        raise TokenizerError(f"{path} lacks some of the 256 bytes, so it cannot encode every text")
    return tokens
