"""Tokenizers of the `tokenizers` library, held as its JSON with the facts that a job needs up front."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

from indexed.errors import IndexedError, TokenizerError
from indexed.storage.cache import remembered
from indexed.text.tokenizer.base import Encoded, JsonBackend
from indexed.text.tokenizer.reference import ROLES, Reference, digest, installed, read_file, sentinels_in
from indexed.version import __version__

# Plain JSON, so that it can be cached: `describe` lists the keys.
Facts = dict[str, Any]

# The library holds about 100 bytes a token until a batch ends.
BATCH_TEXTS = 32

USUAL_SPELLINGS = {
    "eos": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"),
    "bos": ("<|begin_of_text|>", "<s>", "<bos>"),
    "pad": ("[PAD]", "<pad>", "<|padding|>"),
    "cls": ("[CLS]",),
    "sep": ("[SEP]",),
    "mask": ("[MASK]", "<mask>"),
}


class Described(Reference):
    """A tokenizer whose attributes come from cached facts."""

    def __init__(self, name: str, facts: Facts, *, add_special_tokens: bool) -> None:
        self.name = name
        self.library = facts["library"]
        self.vocab_size = facts["vocab_size"]
        for role in ROLES:
            setattr(self, role, facts["ids"].get(role))
        self.sentinels = tuple(facts["sentinels"])
        self.appended = facts["appended"]
        self.special_strings = tuple(facts["special_strings"])
        self.specials_are_plain_text = facts["specials_are_plain_text"]
        self.notes = tuple(facts["notes"])
        if add_special_tokens:
            self.leading_ids, self.trailing_ids = map(tuple, facts["frame"])
        self.recipe = [facts["digest"], self.specials_are_plain_text]
        self._add_special_tokens = add_special_tokens
        self._limit: int = facts["id_limit"]

    def _id_limit(self) -> int:
        return self._limit


class SerializedTokenizer(Described):
    def __init__(self, name: str, facts: Facts, *, add_special_tokens: bool) -> None:
        super().__init__(name, facts, add_special_tokens=add_special_tokens)
        self.json: str = facts["json"]
        self._splits_special_tokens: bool = facts["split_special_tokens"]
        self._restore_scores: bool = facts["restore_scores"]
        self.chat_template: str | None = facts.get("chat_template")
        self._named_tokens: dict[str, Any] | None = facts.get("named_tokens")

    @property
    def named_tokens(self) -> dict[str, Any]:
        """The spellings that a chat template can refer to, such as `eos_token`."""
        if self._named_tokens is not None:
            return self._named_tokens
        ids = {f"{role}_token": getattr(self, role) for role in ROLES if role != "eod"}
        return {name: self._built.id_to_token(value) for name, value in ids.items() if value is not None}

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """The characters that each of the text's own tokens covers."""
        return self._built.encode(text, add_special_tokens=False).offsets

    @cached_property
    def _built(self) -> Any:
        built = rebuild(self.json, restore_scores=self._restore_scores)
        built.encode_special_tokens = self._splits_special_tokens
        return built

    def _encode(self, text: str) -> list[int]:
        return self._built.encode(self.normalize(text), add_special_tokens=self._add_special_tokens).ids

    def encode_batch(self, texts: Sequence[str]) -> Encoded:
        encode = self._built.encode_batch_fast
        rows: list[list[int]] = []
        for start in range(0, len(texts), BATCH_TEXTS):
            batch = texts[start : start + BATCH_TEXTS]
            try:
                encoded = encode(
                    list(map(self.normalize, batch)), add_special_tokens=self._add_special_tokens
                )
                rows += [row.ids for row in encoded]
            except Exception:  # One by one, the text at fault gets its own message.
                rows += map(self.encode, batch)
        return Encoded.from_lists(rows)

    def _decode(self, ids: list[int]) -> str:
        return self._built.decode(ids, skip_special_tokens=False)

    def _vocabulary(self) -> dict[str, int]:
        return self._built.get_vocab()

    def backend(self) -> JsonBackend:
        return JsonBackend(lambda: self._built, self._splits_special_tokens)


def rebuild(serialized: str, *, restore_scores: bool = False) -> Any:
    import tokenizers

    built = tokenizers.Tokenizer.from_str(serialized)
    if restore_scores:
        # The library's JSON parser can miss a Unigram score by one bit, which breaks ties the other way.
        model = json.loads(serialized)["model"]
        pieces = [tuple(entry) for entry in model["vocab"]]
        built.model = tokenizers.models.Unigram(pieces, model["unk_id"], model["byte_fallback"])
    built.no_truncation()
    built.no_padding()
    return built


def describe(
    vocabulary: Mapping[str, int], roles: Mapping[str, str], serialized: str, **overrides: Any
) -> Facts:
    return {
        "json": serialized,
        "digest": digest(serialized.encode()),
        "restore_scores": False,
        "split_special_tokens": False,
        "library": installed("tokenizers"),
        "vocab_size": len(vocabulary),
        "id_limit": max(vocabulary.values(), default=-1) + 1,
        "ids": {role: vocabulary[token] for role, token in roles.items() if token in vocabulary},
        "sentinels": sentinels_in(vocabulary),
        "appended": {},
        "frame": [[], []],
        "special_strings": [],
        "specials_are_plain_text": False,
        "notes": [],
        **overrides,
    }


def frame_of(built: Any) -> list[list[int]]:
    """The ids that the post-processor puts before and after a text."""
    import tokenizers

    placeholder = 2**32 - 1
    text = tokenizers.Encoding()
    text.pad(1, pad_id=placeholder)
    ids = built.post_process(text).ids
    leading = list(takewhile(placeholder.__ne__, ids))
    return [leading, ids[len(leading) + 1 :]]


def special_strings_of(built: Any) -> list[str]:
    return [token.content for _, token in sorted(built.get_added_tokens_decoder().items()) if token.special]


def remembered_facts(source: str, description: Any, compute: Callable[[], Facts]) -> Facts:
    """Cached facts. Whatever goes wrong in computing them is the fault of the files at `source`."""
    try:
        return remembered("tokenizers", [__version__, installed("tokenizers"), description], compute)
    except IndexedError:
        raise
    except Exception as error:  # The library raises plain Exception.
        raise TokenizerError(f"cannot load a tokenizer from {source}: {error}") from error


def from_json_file(
    path: str, *, add_special_tokens: bool, special_tokens: Sequence[str], eod_token: str | None = None
) -> SerializedTokenizer:
    content = read_file(path, "tokenizer file")
    configured = _configured_roles(Path(path))

    def compute() -> Facts:
        serialized = content.decode("utf-8-sig")
        built = rebuild(serialized)
        saved = json.loads(serialized)
        if special_tokens:
            built.add_special_tokens(list(special_tokens))
            saved["added_tokens"] = json.loads(built.to_str())["added_tokens"]
        if special_tokens or saved.get("truncation") or saved.get("padding"):
            serialized = json.dumps({**saved, "truncation": None, "padding": None}, ensure_ascii=False)
        specials = special_strings_of(built)
        roles = {**_evident_roles(specials), **configured}
        roles["eod"] = eod_token or roles.get("eos") or roles.get("sep", "")
        return describe(built.get_vocab(), roles, serialized, frame=frame_of(built), special_strings=specials)

    facts = remembered_facts(path, ["file", digest(content), configured, special_tokens, eod_token], compute)
    return SerializedTokenizer(path, facts, add_special_tokens=add_special_tokens)


def _configured_roles(path: Path) -> dict[str, str]:
    """A tokenizer.json doesn't say which token ends a text, but the configuration saved beside it does."""
    roles = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        with suppress(FileNotFoundError):
            try:
                config = dict(json.loads(path.with_name(name).read_bytes()))
            except (ValueError, TypeError) as error:
                raise TokenizerError(f"{path.with_name(name)} is not a JSON object: {error}") from error
            for role in USUAL_SPELLINGS:
                if token := config.get(f"{role}_token"):
                    roles[role] = token["content"] if isinstance(token, dict) else token
    return roles


def _evident_roles(specials: Sequence[str]) -> dict[str, str]:
    """The roles for which exactly one of the usual spellings is a special token."""
    candidates = {role: set(usual).intersection(specials) for role, usual in USUAL_SPELLINGS.items()}
    return {role: found.pop() for role, found in candidates.items() if len(found) == 1}
