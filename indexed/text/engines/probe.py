"""The test that the kernels must pass with a tokenizer before they encode a user's text."""

import copy
import random
import time
from contextlib import suppress
from typing import TypedDict

from indexed.errors import InputError, TokenizerError
from indexed.text.engines import rows
from indexed.text.engines.encoder import EngineMismatchError, KernelEncoder
from indexed.text.engines.program import cached_program
from indexed.text.engines.stages import Unsupported
from indexed.text.tokenizer.base import Encoded, Tokenizer

FRAGMENTS = (
    *("the", "The", "HTTPServer", "unaffable", "x", "I", "snake_case", "0", "12", "1234567", "3.14"),
    *("'s", "'S", "'t", "'re", "'VE", "'m", "'ll", "'Ll", "'d", "'", "''", "’s", "'ſ"),
    *(" ", " ", " ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", "\r", " \n ", "\xa0", "\u3000", "\u2028"),
    *(".", ",", "...", "-----", "##", "/", "$", "(", "<", "]", "_", "—", "«", "\x00", "\x0b", "\x1f", "\x85"),
    *("é", "e\u0301", "\u0323\u0301", "\u0301\u0323", "İ", "ß", "ΟΔΟΣ", "Привет", "مَرحبا", "हिन्दी", "น้ำ"),
    *(
        "中文",
        "が",
        "か\u3099",
        "한국어",
        "\u1112\u1161\u11ab",
        "²",
        "٣",
        "ﬁ",
        "😀",
        "\u200d",
        "\ufe0f",
        "\ufffd",
        "▁",
        "<unk>",
        "Σ",
        "，",
    ),
)
_BESIDE_A_TOKEN = (
    "{0}",
    "a{0}b",
    "a {0} b",
    "a  {0}  b",
    "\n{0}\n\n",
    "{0}{0} {0}",
    "!{0}'s",
    "é\xa0{0}\xa0é",
)


class Verdict(TypedDict, total=False):
    reason: str | None  # Why the kernels must not be used.
    load_seconds: float
    is_byte_level: bool
    splits_at_spaces: bool


def mixed_texts(fragments: tuple[str, ...], count: int, seed: int) -> list[str]:
    """Short random mixtures, in which each kind of character soon meets every other."""
    generator = random.Random(seed)
    return ["".join(generator.choices(fragments, k=generator.randint(1, 24))) for _ in range(count)]


def probe(tokenizer: Tokenizer, key: str) -> Verdict:
    try:
        program = cached_program(tokenizer, key)
    except Unsupported as error:
        return Verdict(reason=f"the fast engine does not cover this tokenizer: {error}")
    # A copy has loaded nothing yet, and takes its memory with it.
    tokenizer, started = copy.deepcopy(tokenizer), time.process_time()
    tokenizer.encode("")
    load_seconds = time.process_time() - started
    texts, expected = [], []
    for text in _probe_texts(tokenizer):
        with suppress(InputError):  # Some tokenizers refuse special tokens inside a text.
            expected.append(tokenizer.encode(text))
            texts.append(text)
    try:
        ids, lengths, *_ = KernelEncoder(tokenizer, program).encode(texts)
        wrong = rows.differing(Encoded(ids, lengths), Encoded.from_lists(expected))
    except EngineMismatchError as error:
        wrong = [error.index]
    if wrong:
        return Verdict(reason=f"the fast engine differs from the reference on {texts[wrong[0]][:60]!a}")
    return Verdict(
        reason=None,
        load_seconds=load_seconds,
        is_byte_level=program.is_byte_level,
        splits_at_spaces=program.splits_at_spaces,
    )


def _probe_texts(tokenizer: Tokenizer) -> list[str]:
    generator, words = random.Random(0), []
    for _ in range(600):
        with suppress(KeyError, TokenizerError):  # A vocabulary may have gaps.
            words.append(tokenizer.decode(generator.choices(range(tokenizer.vocab_size), k=8)))
    added = generator.sample(tokenizer.special_strings, min(len(tokenizer.special_strings), 12))
    near_misses = [variant for token in added for variant in (token.swapcase(), token[:-1])]
    sizes = (*range(1, 40), 99, 100, 101, 199, 200, 201, 255, 256, 257, 1000)
    # Runs of one character have paths of equal score, so these show how a Unigram model rounds its totals.
    ties = [f"{word[:20]} {generator.choice('-=.0a') * generator.randint(3, 40)}" for word in words]
    return [
        "",
        *FRAGMENTS,
        *map(chr, range(128)),
        *words,
        *(word.replace(" ", "") for word in words[:200]),
        *mixed_texts(FRAGMENTS, 1000, seed=0),
        *mixed_texts((*FRAGMENTS, *added, *near_misses), 400, seed=1),
        *(context.format(token) for token in added for context in _BESIDE_A_TOKEN),
        *(f"a {unit * size} b" for unit in ("a", "я", "é", "7", "-", " ", "\n") for size in sizes),
        " ".join(
            text for text in ties * 3 if not any(token in text for token in tokenizer.special_strings[:20])
        ),
    ]
