"""Small trained vocabularies, and the parts of a tokenizer.json."""

import io
import json
import random
from base64 import b64encode
from functools import cache

import sentencepiece
import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from indexed.text.engines.probe import FRAGMENTS, mixed_texts
from indexed.text.tokenizer import load_tokenizer
from indexed.text.tokenizer.byte_level import ALPHABET, spelled_bytes
from tests.text.engines.differential import PROSE

# The last fragments are left out, so that there are unknown characters.
_SEEN = tuple(fragment for fragment in FRAGMENTS[:-16] if "\0" not in fragment)
LINES = [*"\n".join(PROSE[:6]).splitlines(), *mixed_texts(_SEEN, 150, seed=5)]


def train_pieces(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=model,
        **{"vocab_size": 800, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1, **options},
    )
    return ModelProto.FromString(model.getvalue())


@cache
def _usual_pieces(kind):
    return train_pieces(model_type=kind).SerializeToString()


def usual_pieces(kind):
    """A copy, which a test may change."""
    return ModelProto.FromString(_usual_pieces(kind))


def saved_pieces(model, folder):
    (path := folder / "tokenizer.model").write_bytes(model.SerializeToString())
    return path


def precompiled(model=None):
    rules = (model or usual_pieces("unigram")).normalizer_spec.precompiled_charsmap
    return json.loads(tokenizers.normalizers.Precompiled(rules).__getstate__())


@cache
def _trained(kind):
    models, trainers = tokenizers.models, tokenizers.trainers
    options = {"vocab_size": 900, "show_progress": False}
    built = tokenizers.Tokenizer(models.BPE())
    if kind == "bytes":
        # Without the pattern, merges cross every place where a pre-tokenizer might cut.
        built.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        options["initial_alphabet"] = sorted(ALPHABET)
    lines = LINES + [line.replace(" ", "▁") for line in LINES]
    built.train_from_iterator(lines, trainers.BpeTrainer(**options))
    return json.dumps(json.loads(built.to_str())["model"])


def byte_bpe(**options):
    return json.loads(_trained("bytes")) | options


def _byte_tokens():
    return [f"<0x{byte:02X}>" for byte in range(256)]


def character_bpe(**options):
    model = json.loads(_trained("characters")) | {"unk_token": "<unk>"} | options
    for token in ["<unk>", *(_byte_tokens() if model["byte_fallback"] else [])]:
        model["vocab"][token] = len(model["vocab"])
    return model


def unigram(*, byte_fallback=False, seed=0):
    """Scores that are tenths make many paths tie, but for the rounding."""
    generator = random.Random(seed)
    pieces = [
        "<unk>",
        *json.loads(_trained("characters"))["vocab"],
        *(_byte_tokens() if byte_fallback else []),
    ]
    vocabulary = [[piece, -generator.randint(1, 30) / 10] for piece in pieces]
    return {"type": "Unigram", "vocab": vocabulary, "unk_id": 0, "byte_fallback": byte_fallback}


def wordpiece(prefix="##", longest_word=100):
    pieces = list(json.loads(_trained("characters"))["vocab"])
    tokens = dict.fromkeys(["<unk>", *pieces, *(prefix + piece for piece in pieces[::-1][3:])])
    return {
        "type": "WordPiece",
        "vocab": {token: number for number, token in enumerate(tokens)},
        "unk_token": "<unk>",
        "continuing_subword_prefix": prefix,
        "max_input_chars_per_word": longest_word,
    }


def step(kind, **options):
    return {"type": kind, **options}


def byte_level(*, use_regex=False, add_prefix_space=False):
    return step("ByteLevel", add_prefix_space=add_prefix_space, trim_offsets=True, use_regex=use_regex)


def metaspace(scheme="always", *, split=True, symbol="▁"):
    return step("Metaspace", replacement=symbol, prepend_scheme=scheme, split=split)


def split(behavior="Isolated", *, invert=False, **pattern):
    return step("Split", pattern=pattern, behavior=behavior, invert=invert)


def replace(content, **pattern):
    return step("Replace", pattern=pattern, content=content)


def strip(*, left, right):
    return step("Strip", strip_left=left, strip_right=right)


FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def added(content, *flags):
    return {"id": 0, "content": content, **{flag: flag in flags for flag in FLAGS}}


def config(model, normalizers=(), pre_tokenizers=(), tokens=()):
    return {
        "model": model,
        "normalizer": step("Sequence", normalizers=list(normalizers)) if normalizers else None,
        "pre_tokenizer": step("Sequence", pretokenizers=list(pre_tokenizers)) if pre_tokenizers else None,
        "added_tokens": list(tokens),
    }


def ranked_tokens():
    """For tiktoken. The last is a word that no merge leads to."""
    merged = [spelled_bytes(token) for token in byte_bpe()["vocab"] if len(token) > 1]
    return [*(bytes([byte]) for byte in range(256)), *merged, b"zebra"]


def megatron_ranks(folder, **options):
    tokens = ranked_tokens()
    entries = [{"rank": rank, "token_bytes": b64encode(token).decode()} for rank, token in enumerate(tokens)]
    (path := folder / "ranks.json").write_text(json.dumps(entries))
    sizes = {"vocab_size": len(tokens) + 20, "tiktoken_num_special_tokens": 20}
    return load_tokenizer(path, type="TikTokenizer", **sizes, **options)
