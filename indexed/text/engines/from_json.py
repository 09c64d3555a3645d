"""Translates a tokenizer of the `tokenizers` library into a program, step by step.

Whatever has no translation here runs on the reference.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from indexed.text import kernels
from indexed.text.engines.characters import learn_normalizer, tokenizers_members
from indexed.text.engines.models import Arithmetic, Merge, Model, Unknowns
from indexed.text.engines.patterns import compile_pattern
from indexed.text.engines.program import Program
from indexed.text.engines.stages import (
    Rewrite,
    Scan,
    SplitAtTokens,
    Stage,
    Strip,
    Token,
    Unsupported,
    normalizing_function,
)
from indexed.text.tokenizer.base import JsonBackend
from indexed.text.tokenizer.byte_level import ALPHABET, spelled_bytes

Step = dict[str, Any]

GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# These treat a character the same anywhere, unless it is a mark or the like, or stands beside one.
_LEARNED_NORMALIZERS = {
    "NFC",
    "NFD",
    "NFKC",
    "NFKD",
    "Lowercase",
    "StripAccents",
    "BertNormalizer",
    "Nmt",
    "Precompiled",
}
_PREFIX_RULES = {"always": kernels.IF_ABSENT, "first": kernels.IF_ABSENT_AT_START, "never": kernels.NEVER}
_UNKNOWN_PENALTY = 10.0


def translate(backend: JsonBackend) -> Program:
    # The library's own account fills in defaults, and has the scores exactly as it holds them.
    saved = json.loads(backend.built().to_str())
    normalizers = list(_steps(saved["normalizer"], "normalizers"))
    pre_tokenizers = list(_steps(saved["pre_tokenizer"], "pretokenizers"))
    added = saved["added_tokens"]
    stages: list[Stage] = [SplitAtTokens.marking(backend.reference_only)] if backend.reference_only else []
    stages += _added_tokens([token for token in added if not token["normalized"]], str, backend)
    if backend.normalize:
        stages.append(learn_normalizer(backend.normalize))
    stages += _normalizing(normalizers, pre_tokenizers)
    normalize = normalizing_function(saved["normalizer"]) if normalizers else str
    # A token may be half of what the first character became. Metaspace takes the other half for the start.
    is_doubtful = bool(normalizers) and any(step.get("prepend_scheme") == "first" for step in pre_tokenizers)
    normalized = [token for token in added if token["normalized"]]
    stages += _added_tokens(normalized, normalize, backend, is_doubtful=is_doubtful)
    for number, step in enumerate(pre_tokenizers, 1):
        if step["type"] == "ByteLevel" and number < len(pre_tokenizers):
            raise Unsupported("a pre-tokenizer follows its ByteLevel step")
        stages += _pre_tokenizing(step)

    model, reads_bytes = saved["model"], any(step["type"] == "ByteLevel" for step in pre_tokenizers)
    if model["type"] == "BPE":
        only_composes = all(step["type"] == "NFC" for step in normalizers)
        is_rewritten = sum(isinstance(stage, Rewrite) for stage in stages) > len(normalizers)
        return Program(stages, _bpe(model, reads_bytes), reads_bytes and only_composes and not is_rewritten)
    if model["type"] == "Unigram" and not reads_bytes:
        built = _unigram(model)
        # The library joins this piece with unknown characters beside it, and looks the whole up again.
        return Program([*stages, SplitAtTokens.marking([model["vocab"][model["unk_id"]][0]])], built)
    if model["type"] == "WordPiece" and not reads_bytes and model["unk_token"] in model["vocab"]:
        built = Model.wordpiece(
            model["vocab"],
            unknown_id=model["vocab"][model["unk_token"]],
            prefix=model["continuing_subword_prefix"],
            longest_word=model["max_input_chars_per_word"],
        )
        is_bert = [step["type"] for step in (*normalizers, *pre_tokenizers)] in (
            ["BertNormalizer", "BertPreTokenizer"],
            ["WhitespaceSplit"],
        )
        has_spaces = any(re.search(r"\s", token["content"] + normalize(token["content"])) for token in added)
        return Program(stages, built, splits_at_spaces=is_bert and not has_spaces)
    raise Unsupported(f"it has a {'byte-level ' if reads_bytes else ''}{model['type']} model")


def _steps(step: Step | None, key: str) -> Iterator[Step]:
    if step and step["type"] == "Sequence":
        for inner in step[key]:
            yield from _steps(inner, key)
    elif step:
        yield step


def _added_tokens(
    added: list[Step], normalize: Callable[[str], str], backend: JsonBackend, *, is_doubtful: bool = False
) -> list[Stage]:
    def flags(token: Step) -> int:
        if token["special"] and backend.specials_are_plain_text:
            return kernels.AS_TEXT
        # The library drops a token of white space, or panics, if the one before has stripped it already.
        may_vanish = token["lstrip"] and normalize(token["content"]).isspace()
        if is_doubtful or may_vanish or token["single_word"]:
            return kernels.FOR_REFERENCE
        return (kernels.LEFT_STRIP if token["lstrip"] else 0) | (
            kernels.RIGHT_STRIP if token["rstrip"] else 0
        )

    tokens = [Token(normalize(token["content"]).encode(), token["id"], flags(token)) for token in added]
    return [SplitAtTokens.of(tokens)] if any(token.flags != kernels.AS_TEXT for token in tokens) else []


def _literal(text: str) -> str:
    return re.sub(r"[!-/:-@\[-`{-~]", lambda mark: rf"\x{ord(mark[0]):02x}", text)


def _scan(pattern: str, *, keeps_matches: bool = True, keeps_gaps: bool = True) -> Scan:
    return compile_pattern(pattern, tokenizers_members, keeps_matches=keeps_matches, keeps_gaps=keeps_gaps)


def _expression(pattern: Step) -> str:
    return pattern["Regex"] if "Regex" in pattern else _literal(pattern["String"])


@cache
def _learned(step: str) -> Rewrite:
    return learn_normalizer(normalizing_function(json.loads(step)))


def _normalizing(steps: list[Step], pre_tokenizers: list[Step]) -> Iterator[Stage]:
    # Metaspace's "first" asks where a span began in the original text, which these stages do not track.
    prefixes_start = [step.get("prepend_scheme") == "first" for step in pre_tokenizers]
    if any(prefixes_start[1:]):
        raise Unsupported("its Metaspace step looks for the start of a text after another has split it")
    guards_start = any(prefixes_start)
    for step in steps:
        kind = step["type"]
        if kind in _LEARNED_NORMALIZERS:
            yield replace(_learned(json.dumps(step)), normalizer=step, guards_start=guards_start)
        elif kind == "Prepend" and not guards_start:
            yield replace(Rewrite.of({}), prefix=step["prepend"], prefix_rule=kernels.ALWAYS)
        elif kind == "Strip" and not (guards_start and step["strip_left"]):
            yield Strip(step["strip_left"], step["strip_right"])
        elif kind == "Replace" and (
            not guards_start or step["content"][:1] in (" ", pre_tokenizers[0]["replacement"])
        ):
            if len(old := step["pattern"].get("String", "")) == 1 and len(step["content"].encode()) < 8:
                yield Rewrite.of({old: step["content"]})
            else:
                pattern = _scan(_expression(step["pattern"]), keeps_gaps=False)
                yield replace(Rewrite.of({}), pattern=pattern, replacement=step["content"])
        else:
            raise Unsupported(f"it has a {kind} normalizer" + (" before Metaspace" if guards_start else ""))


def _pre_tokenizing(step: Step) -> Iterator[Stage]:
    kind = step["type"]
    if kind == "ByteLevel":
        if step["add_prefix_space"]:
            yield replace(Rewrite.of({}), prefix=" ", prefix_rule=kernels.IF_ABSENT)
        if step["use_regex"]:
            yield _scan(GPT2_PATTERN)
    elif kind == "Metaspace":
        symbol = step["replacement"]
        yield replace(
            Rewrite.of({" ": symbol}), prefix=symbol, prefix_rule=_PREFIX_RULES[step["prepend_scheme"]]
        )
        if step["split"]:
            yield _scan(f"{_literal(symbol)}[^{_literal(symbol)}]*")
    elif kind == "Split":
        yield _split(step)
    elif kind == "Digits":
        yield _scan(r"\p{Digits}" if step["individual_digits"] else r"\p{Digits}+")
    elif kind in ("WhitespaceSplit", "BertPreTokenizer"):
        yield _scan(r"\p{WhitespaceSplit}+", keeps_matches=False)
        if kind == "BertPreTokenizer":
            yield _scan(r"\p{BertPunctuation}")
    elif kind == "Punctuation" and step["behavior"] in ("Isolated", "Contiguous"):
        yield _scan(r"\p{BertPunctuation}" + ("+" if step["behavior"] == "Contiguous" else ""))
    else:
        raise Unsupported(f"it has a {kind} pre-tokenizer")


def _split(step: Step) -> Scan:
    behavior, pattern = step["behavior"], _expression(step["pattern"])
    if behavior == "Isolated":
        return _scan(pattern)
    if behavior == "Removed":
        return _scan(pattern, keeps_matches=step["invert"], keeps_gaps=not step["invert"])
    if len(step["pattern"].get("String", "")) == 1 and not step["invert"]:
        merged = {
            "MergedWithNext": "{0}[^{0}]*",
            "MergedWithPrevious": "[^{0}]+{0}?|{0}",
            "Contiguous": "{0}+",
        }
        return _scan(merged[behavior].format(pattern))
    raise Unsupported(f"it has a Split pre-tokenizer with the behavior {behavior}")


def _merges(model: Step) -> Iterator[Merge]:
    vocabulary = model["vocab"]
    for rank, (left, right) in enumerate(model["merges"]):
        yield vocabulary[left], vocabulary[right], rank, vocabulary[left + right]


def _byte_ids(vocabulary: dict[str, int]) -> list[int]:
    """The ids for byte fallback. A byte needs none if it is a piece by itself, or never occurs in UTF-8."""
    ids = [vocabulary.get(f"<0x{byte:02X}>", -1) for byte in range(256)]
    needed = [byte for byte in range(128) if chr(byte) not in vocabulary] + [
        *range(0x80, 0xC0),
        *range(0xC2, 0xF5),
    ]
    if any(ids[byte] < 0 for byte in needed):
        raise Unsupported("it falls back to bytes, but lacks a token for some")
    return ids


def _bpe(model: Step, reads_bytes: bool) -> Model:
    vocabulary = model["vocab"]
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model[option]:
            raise Unsupported(f"its BPE model has a {option}")
    if len(set(vocabulary.values())) < len(vocabulary) or not vocabulary:
        raise Unsupported("two tokens of its vocabulary share an id")
    id_limit, merges = max(vocabulary.values()) + 1, list(_merges(model))
    if reads_bytes:
        if (model["unk_token"] or model["byte_fallback"]) and not vocabulary.keys() >= ALPHABET:
            raise Unsupported("its byte-level vocabulary lacks some bytes, and stands in for them")
        tokens = {
            spelled_bytes(token): number for token, number in vocabulary.items() if ALPHABET.issuperset(token)
        }
        return Model.byte_bpe(tokens, merges, id_limit=id_limit, takes_whole_words=model["ignore_merges"])
    if model["ignore_merges"] or not (model["byte_fallback"] or model["unk_token"] in vocabulary):
        raise Unsupported("its BPE model ignores merges, or leaves out unknown characters")
    byte_ids = _byte_ids(vocabulary) if model["byte_fallback"] else None
    unknowns = Unknowns(vocabulary.get(model["unk_token"], 0), model["fuse_unk"], byte_ids)
    if np.isin(np.array(merges).reshape(-1, 4)[:, :2], byte_ids or [unknowns.id]).any():
        raise Unsupported("its BPE model merges the tokens that stand for unknown characters")
    return Model.character_bpe(vocabulary, merges, unknowns, id_limit=id_limit, parts={})


def _unigram(model: Step) -> Model:
    vocabulary = {piece: number for number, (piece, _) in enumerate(model["vocab"]) if piece}
    scores = [score for _, score in model["vocab"]]
    if model["unk_id"] is None or None in scores or min(scores) >= _UNKNOWN_PENALTY:
        raise Unsupported("its Unigram model has no unknown token, or odd scores")
    unknowns = Unknowns(model["unk_id"], byte_ids=_byte_ids(vocabulary) if model["byte_fallback"] else None)
    return Model.unigram(vocabulary, scores, min(scores) - _UNKNOWN_PENALTY, unknowns, Arithmetic())
