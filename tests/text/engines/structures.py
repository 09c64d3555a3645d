"""One tokenizer for each entry of the allow-list, and the oracle to hold it against."""

import json
from functools import cache

import tokenizers
from indexed.text.engines.structures import LLAMA3_PATTERN, QWEN2_PATTERN

from indexed.text.tokenizer.base import Backend, Tokenizer
from indexed.tokenizer_identity import TokenizerIdentity
from tests import models


class Plain(Tokenizer):
    """Exactly `tokenizers`, with nothing of ours in between."""

    def __init__(self, config, *, add=True, plain=False):
        self.oracle = tokenizers.Tokenizer.from_str(json.dumps(config))
        self.oracle.encode_special_tokens = plain
        self._backend = Backend(self.oracle.to_str(), add, plain)
        self.special_strings = tuple(token["content"] for token in config["added_tokens"])
        sample = self.oracle.encode("a", add_special_tokens=add)
        middle = sample.sequence_ids.index(0)
        self.leading_ids, self.trailing_ids = tuple(sample.ids[:middle]), tuple(sample.ids[middle + 1 :])

    def encode(self, text):
        return self.oracle.encode(text, add_special_tokens=self._backend.add_special_tokens).ids

    def decode(self, ids):
        return self.oracle.decode(list(ids), skip_special_tokens=False)

    def vocabulary(self):
        return self.oracle.get_vocab()

    def describe(self):
        return TokenizerIdentity(hash=str(hash(self._backend)))

    def backend(self):
        return self._backend


def config(model, *, model_options=(), **parts):
    loaded = json.loads((models.folder(model) / "tokenizer.json").read_bytes())
    loaded["model"].update(model_options)
    return loaded | parts


def byte_level(*, use_regex=True, add_prefix_space=False):
    return {
        "type": "ByteLevel",
        "add_prefix_space": add_prefix_space,
        "trim_offsets": True,
        "use_regex": use_regex,
    }


def split_by(pattern):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, byte_level(use_regex=False)]}


ALLOWED = {
    "gpt2": lambda: Plain(config(models.GPT2)),
    "gpt2-legacy": lambda: Plain(config(models.GPT2), plain=True),
    "roberta": lambda: Plain(config("FacebookAI/roberta-base")),
    "smollm2": lambda: Plain(config(models.SMOL, pre_tokenizer=byte_level())),
    "llama3": lambda: Plain(
        config(models.SMOL, pre_tokenizer=split_by(LLAMA3_PATTERN), model_options={"ignore_merges": True})
    ),
    "qwen2": lambda: Plain(
        config(models.SMOL, pre_tokenizer=split_by(QWEN2_PATTERN), normalizer={"type": "NFC"})
    ),
    "bert": lambda: Plain(config(models.BERT)),
    "bert-cased": lambda: Plain(config(models.BERT_CASED), add=False),
    "bert-legacy": lambda: Plain(
        config(models.BERT, model_options={"max_input_chars_per_word": 200}), add=False, plain=True
    ),
}


@cache
def allowed(name):
    return ALLOWED[name]()
