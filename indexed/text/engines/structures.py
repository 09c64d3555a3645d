"""The allow-list: which accelerator may serve which kind of tokenizer."""

import re
from typing import Any

import msgspec

from indexed.text.tokenizer.base import Backend

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_PUNCTUATION_AND_SPACE = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3_PATTERN = rf"{_CONTRACTIONS}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{{1,3}}|{_PUNCTUATION_AND_SPACE}"
QWEN2_PATTERN = LLAMA3_PATTERN.replace("{1,3}", "")

# A new word always starts at these places, so the two sides can be encoded apart.
BYTE_LEVEL_CUT = re.compile(r"(?<=[A-Za-z]) (?=[A-Za-z])|(?<=[一-龥])。")
WORDPIECE_CUT = re.compile(r"[ \n一-龥。]")


class Structure:
    """A tokenizer.json as an accelerator gets it: no wrapping ids, padding or plain-text specials."""

    def __init__(self, backend: Backend) -> None:
        # The merges are most of the file, and only the accelerator needs them parsed.
        parts = msgspec.json.decode(backend.json, type=dict[str, msgspec.Raw])
        model = msgspec.json.decode(parts.pop("model"), type=dict[str, msgspec.Raw])
        self.model: dict[str, Any] = {
            key: raw if key == "merges" else msgspec.json.decode(raw) for key, raw in model.items()
        }
        self.parts: dict[str, Any] = {key: msgspec.json.decode(raw) for key, raw in parts.items()}
        self.parts.update(post_processor=None, truncation=None, padding=None)
        self.normalizer: dict[str, Any] = _steps(self.parts.get("normalizer"), "normalizers")
        self.pre_tokenizer: dict[str, Any] = _steps(self.parts.get("pre_tokenizer"), "pretokenizers")
        self.added: list[dict[str, Any]] = self.parts.get("added_tokens") or []
        if backend.specials_are_plain_text and all(token["special"] for token in self.added):
            self.added = []
        self._some_added_are_plain = backend.specials_are_plain_text and bool(self.added)

    def to_json(self, model: dict[str, Any], added: list[dict[str, Any]]) -> bytes:
        return msgspec.json.encode({**self.parts, "model": model, "added_tokens": added})

    def accelerator(self) -> str | None:
        """The library whose differential tests cover this structure, if there is one."""
        if self._some_added_are_plain:
            return None
        if self._is_byte_level_bpe() and not any(map(_may_span_a_byte_level_cut, self.added)):
            return "gigatoken"
        if self._is_bert_wordpiece() and all(map(_is_bracketed_name, self.added)):
            return "tokie"
        return None

    def __str__(self) -> str:
        normalizer, pre_tokenizer = self.normalizer["type"], self.pre_tokenizer["type"]
        return f"model {self.model.get('type')}, normalizer {normalizer}, pre-tokenizer {pre_tokenizer}"

    def _is_byte_level_bpe(self) -> bool:
        extras = ("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")
        if self.model.get("type") != "BPE" or any(map(self.model.get, extras)):
            return False
        steps = self.pre_tokenizer
        if steps["type"] == "ByteLevel":
            plain = not steps["add_prefix_space"] and steps.get("use_regex", True)
            return plain and self.normalizer["type"] == "none"
        if steps["type"] != "Split+ByteLevel" or self.normalizer["type"] not in ("none", "NFC"):
            return False
        return (
            steps["pattern"].get("Regex") in (LLAMA3_PATTERN, QWEN2_PATTERN)
            and steps["behavior"] == "Isolated"
            and not (steps["invert"] or steps["add_prefix_space"] or steps.get("use_regex", True))
        )

    def _is_bert_wordpiece(self) -> bool:
        normalizer = self.normalizer
        return (
            (self.model.get("type"), normalizer["type"], self.pre_tokenizer["type"])
            == ("WordPiece", "BertNormalizer", "BertPreTokenizer")
            and self.model["continuing_subword_prefix"] == "##"
            and normalizer["clean_text"]
            and normalizer["handle_chinese_chars"]
            and normalizer["strip_accents"] in (None, normalizer["lowercase"])
        )


def _steps(stage: dict[str, Any] | None, key: str) -> dict[str, Any]:
    """One stage's options, with a sequence of steps merged under a type such as `Split+ByteLevel`."""
    steps = stage.get(key, [stage]) if stage else []
    options = {name: value for step in steps for name, value in step.items()}
    return {**options, "type": "+".join(step["type"] for step in steps) or "none"}


def _is_bracketed_name(token: dict[str, Any]) -> bool:
    """Like [SEP]: found as it is written, and never across a cut."""
    exact = not (token["normalized"] or token["single_word"])
    return exact and re.fullmatch(r"[\[<][!-~]*[\]>]", token["content"]) is not None


def _may_span_a_byte_level_cut(token: dict[str, Any]) -> bool:
    content = token["content"] + " " * token["rstrip"]
    return re.search(r"\w\s|\s\w|。", content) is not None
