"""Asks the reference libraries how they treat each character, since each has its own version of Unicode."""

import unicodedata
from collections.abc import Callable, Iterable
from functools import cache

import numpy as np

from indexed.storage.cache import remembered
from indexed.text.engines.stages import CODE_POINTS, Rewrite
from indexed.text.tokenizer.reference import installed

_BLOCK = 1 << 14
# Hangul's letters, flags and skin tones join their neighbours, although they are no marks.
_JOINING = (
    range(0x1100, 0x1200),
    range(0xA960, 0xA980),
    range(0xD7B0, 0xD800),
    range(0x1F1E6, 0x1F200),
    range(0x1F3FB, 0x1F400),
)
_NAMED_CLASSES = {r"\p{WhitespaceSplit}", r"\p{Digits}", r"\p{BertPunctuation}"}


def _blocks() -> Iterable[str]:
    codes = np.r_[:0xD800, 0xE000:CODE_POINTS].astype("<u4")
    return (
        codes[start : start + _BLOCK].tobytes().decode("utf-32-le") for start in range(0, len(codes), _BLOCK)
    )


def _members(library: str, name: str, select: Callable[[str], str]) -> list[int]:
    """`select` gives those characters of a text that are in the class."""

    def edges() -> list[int]:
        flags = np.zeros(CODE_POINTS, bool)
        flags[np.frombuffer("".join(map(select, _blocks())).encode("utf-32-le"), "<u4")] = True
        return np.flatnonzero(np.diff(flags, prepend=False)).tolist()

    if len(name) == 1 and name != ".":
        return [ord(name), ord(name) + 1]
    return remembered("characters", [installed(library), name], edges)


def tokenizers_members(name: str) -> list[int]:
    """A class of Oniguruma's, or one of `_NAMED_CLASSES`, which are built into pre-tokenizers."""
    from tokenizers import Regex, normalizers, pre_tokenizers

    def matched(text: str) -> str:
        return normalizers.Replace(Regex(f"(?:(?!{name})(?m:.))+"), "").normalize_str(text)

    def built_in(text: str) -> str:
        splitter = {
            r"\p{WhitespaceSplit}": pre_tokenizers.WhitespaceSplit(),
            r"\p{Digits}": pre_tokenizers.Digits(individual_digits=True),
            r"\p{BertPunctuation}": pre_tokenizers.BertPreTokenizer(),
        }[name]
        # Each character comes twice, so only one that is split from itself stands alone.
        doubled = np.repeat(np.frombuffer(text.encode("utf-32-le"), "<u4"), 2).tobytes().decode("utf-32-le")
        words = [word for word, _ in splitter.pre_tokenize_str(doubled)]
        if name == r"\p{WhitespaceSplit}":
            return "".join(set(text).difference(*words))
        return "".join(word for word in words if len(word) == 1)

    return _members("tokenizers", name, built_in if name in _NAMED_CLASSES else matched)


def tiktoken_members(name: str) -> list[int]:
    import tiktoken

    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=f"(?:{name})+", mergeable_ranks=ranks, special_tokens={})
    return _members("tiktoken", name, lambda text: encoding.decode(encoding.encode_ordinary(text)))


@cache
def _may_depend_on_neighbours() -> np.ndarray:
    """Marks and their like, and every character that Python's Unicode does not know yet."""
    kinds = np.array(list(map(unicodedata.category, map(chr, range(CODE_POINTS)))))
    flags = np.isin(kinds, ["Mn", "Mc", "Me", "Cf", "Cn", "Co", "Cs"])
    for codes in _JOINING:
        flags[codes.start : codes.stop] = True
    decomposed = {
        code: parts.split()
        for code in np.flatnonzero(~flags).tolist()
        if (parts := unicodedata.decomposition(chr(code)))
    }
    flags[[int(parts[1], 16) for parts in decomposed.values() if len(parts) == 2 and parts[0][0] != "<"]] = (
        True
    )
    flags[[code for code in decomposed if flags[ord(unicodedata.normalize("NFKD", chr(code))[0])]]] = True
    return flags


def learn_normalizer(normalize: Callable[[str], str]) -> Rewrite:
    """A table of what `normalize` makes of each character whose neighbours cannot matter.

    A character that is removed lets its neighbours meet, so it counts among the others.
    """
    in_context = _may_depend_on_neighbours().copy()
    # SentencePiece's rules, in `tokenizers`, swallow whatever forms one grapheme with a "²".
    before, after = "²", "²\u0301"
    around = normalize(before), normalize(after)
    replacements = {}
    for character in map(chr, np.flatnonzero(~in_context).tolist()):
        alone = normalize(character)
        if not alone or normalize(before + character + after) != around[0] + alone + around[1]:
            in_context[ord(character)] = True
        elif alone != character:
            replacements[character] = alone
    if normalize("\r\n") != normalize("\r") + normalize("\n"):
        in_context[ord("\r")] = True
    return Rewrite.of(replacements, in_context)
