"""The test that an accelerator must pass with a tokenizer before it encodes a user's text."""

import random
from typing import TypedDict

from indexed.text.engines import rows
from indexed.text.engines.accelerators import ACCELERATORS
from indexed.text.engines.encoder import AcceleratedEncoder, EngineMismatchError
from indexed.text.engines.structures import Structure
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


class Verdict(TypedDict):
    library: str | None
    reason: str | None  # Why there is no library.
    disputed_strings: list[str]  # Characters and added tokens that only the reference gets right.


def mixed_texts(fragments: tuple[str, ...], count: int, seed: int) -> list[str]:
    """Short random mixtures, in which each kind of character soon meets every other."""
    generator = random.Random(seed)
    return ["".join(generator.choices(fragments, k=generator.randint(1, 24))) for _ in range(count)]


def probe(tokenizer: Tokenizer, installed: dict[str, str | None]) -> Verdict:
    backend = tokenizer.backend()
    if backend is None:
        return _refusal("no accelerator serves this kind of tokenizer")
    structure = Structure(backend)
    library = structure.accelerator()
    if library is None:
        return _refusal(f"no accelerator is known to be exact for this tokenizer ({structure})")
    tested = ACCELERATORS[library].tested_version
    if installed[library] != tested:
        found = f"is at version {installed[library]}" if installed[library] else "is not installed"
        return _refusal(f"{library} {found}: run `pip install {library}=={tested}`")
    try:
        encoder = AcceleratedEncoder(tokenizer, structure, library, ())
    except ValueError as error:
        return _refusal(f"{library} cannot load this tokenizer: {error}")
    disputed = encoder.characters.disputed([chr(code) for code in range(128)])
    disputed += _disputed_tokens(encoder, [token["content"] for token in structure.added])
    if any(len(string) == 1 and (string.isprintable() or string == "\n") for string in disputed):
        return _refusal(f"{library} differs from the reference on common characters")
    disputed += backend.reference_only
    encoder.screen_strings(disputed)
    texts = _probe_texts(tokenizer, structure)
    try:
        ids, lengths, *_ = encoder.encode(texts)
        wrong = rows.differing(Encoded(ids, lengths), tokenizer.encode_batch(texts))
    except EngineMismatchError as error:
        wrong = [error.index]
    if wrong:
        return _refusal(f"{library} differs from the reference on {texts[wrong[0]][:60]!a}")
    return Verdict(library=library, reason=None, disputed_strings=disputed)


def _refusal(reason: str) -> Verdict:
    return Verdict(library=None, reason=reason, disputed_strings=[])


def _disputed_tokens(encoder: AcceleratedEncoder, tokens: list[str]) -> list[str]:
    texts = [context.format(token) for token in tokens for context in _BESIDE_A_TOKEN]
    wrong = rows.differing(encoder.accelerator.encode(texts), encoder.reference(texts)) if texts else []
    return sorted({tokens[row // len(_BESIDE_A_TOKEN)] for row in wrong})


def _probe_texts(tokenizer: Tokenizer, structure: Structure) -> list[str]:
    generator = random.Random(0)
    ids = sorted(structure.model["vocab"].values())
    words = [tokenizer.decode(generator.choices(ids, k=8)) for _ in range(1000)]
    added = [*tokenizer.special_strings, *(token["content"] for token in structure.added)]
    some_added = generator.sample(added, min(len(added), 12))
    near_misses = [variant for token in some_added for variant in (token.swapcase(), token[:-1])]
    limit = structure.model.get("max_input_chars_per_word", 100)
    sizes = (*range(1, 70), limit - 1, limit, limit + 1, 2 * limit + 1, 1000)
    return [
        "",
        *FRAGMENTS,
        *words,
        *(word.replace(" ", "") for word in words[:300]),
        *mixed_texts(FRAGMENTS, 1500, seed=0),
        *mixed_texts((*FRAGMENTS, *some_added, *near_misses), 500, seed=1),
        *(f"a {unit * size} b" for unit in ("a", "я", "é", "7", "-", " ", "\n") for size in sizes),
        "one more line.\n" * 5000,
    ]
