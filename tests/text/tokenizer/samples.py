"""Texts, tiny models and the megatron-core oracle, shared by the tokenizer tests."""

import base64
import io
import json
import pickle
import random

from indexed.text.tokenizer.base import JsonBackend

PARTS = [
    *[
        "the",
        "quick",
        "Brown",
        "fox",
        "DON'T",
        "it's",
        "2024",
        "3.14",
        "naïve",
        "cafe\u0301",
        "你好",
        "Мир",
        "😀",
    ],
    *[
        " ",
        " ",
        " ",
        "  ",
        "\n",
        "\r\n",
        "\t",
        "\u00a0",
        "\u200b",
        "\x00",
        ".",
        ",",
        "/",
        "-" * 29,
        "x" * 150,
    ],
    *["<|endoftext|>", "<|im_end|>", "[MASK]", "[SEP]", "<s>", "</s>", "<mask>", "<EOD>", "<extra_id_1>"],
]
_random = random.Random(0)
TEXTS = ["", " ", *("".join(_random.choices(PARTS, k=_random.randint(1, 30))) for _ in range(150))]


def megatron(library, path=None, **options):
    from megatron.core.tokenizers import MegatronTokenizer

    return MegatronTokenizer.from_pretrained(path and str(path), {"library": library}, **options)


def check_encodes_like(tokenizer, oracle, texts=TEXTS):
    """Every route to the ids gives the oracle's: one text, a batch, a pickled copy and the backend."""
    expected = [list(oracle(text)) for text in texts]
    assert [tokenizer.encode(text) for text in texts] == expected
    copy = pickle.loads(pickle.dumps(tokenizer))
    ids, lengths = copy.encode_batch(texts)
    assert lengths.tolist() == [len(row) for row in expected]
    assert ids.tolist() == [value for row in expected for value in row]
    assert json.dumps(copy.identity()) == json.dumps(tokenizer.identity())
    if isinstance(backend := tokenizer.backend(), JsonBackend):
        rows = backend.built().encode_batch(list(map(tokenizer.normalize, texts)), add_special_tokens=False)
        assert [[*tokenizer.leading_ids, *row.ids, *tokenizer.trailing_ids] for row in rows] == expected


def train_sentencepiece(path, **options):
    import sentencepiece

    model = io.BytesIO()
    lines = ["the quick Brown fox, it's 2024. 你好 a b c"] * 20
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=50,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **options,
    )
    path.write_bytes(model.getvalue())
    return path


def write_ranks(path):
    """261 ranks. The last two tell the two patterns apart."""
    tokens = [*(bytes([value]) for value in range(256)), b"th", b"the", b"  ", b"eB", b"\n/"]
    entries = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
        for rank, token in enumerate(tokens)
    ]
    path.write_text(json.dumps(entries))
    return path
