"""The automaton finds the matches that Oniguruma and tiktoken find."""

import random
from itertools import pairwise

import pytest
import tiktoken
from tokenizers import Regex, pre_tokenizers

from indexed.text.engines.characters import tiktoken_members, tokenizers_members
from indexed.text.engines.patterns import compile_pattern
from indexed.text.engines.probe import mixed_texts
from indexed.text.engines.stages import Batch, Unsupported
from indexed.text.utf8 import Utf8Texts
from tests.text.engines.differential import FencedBuffers, seeds

ITEMS = ("a", "a", "b", "s", " ", "é", r"\n", ".", r"\s", r"\S", r"\p{L}", "[^a]", "(?i:s)")
QUANTIFIERS = ("?", "*", "+", "{2}", "{1,3}", "{0,2}", "{2,}")
TEXTS = mixed_texts((*"aaabbsS \n\né1😀ſß", "ab", "  "), 60, seed=0)


def random_pattern(generator, depth=0):
    def item():
        chance = generator.random()
        if chance < 0.12:
            return generator.choice(["$", *(f"(?{sign}{generator.choice(ITEMS)})" for sign in "=!")])
        is_group = chance < 0.35 and depth < 2
        body = f"(?:{random_pattern(generator, depth + 1)})" if is_group else generator.choice(ITEMS)
        if generator.random() < 0.5:
            return body
        return body + generator.choice(QUANTIFIERS) + generator.choice(["", "", "", "?", "+"])

    options = range(generator.randint(1, 3))
    return "|".join("".join(item() for _ in range(generator.randint(1, 3))) for _ in options)


def scanned(scan, texts):
    batch = Batch.of(Utf8Texts.of(texts), FencedBuffers())
    scan(batch)
    assert batch.buffers.overrun() == []
    words = [batch.text[start:stop].tobytes().decode() for start, stop in batch.spans.tolist()]
    return [words[first:last] for first, last in pairwise(batch.rows)]


def check_like_oniguruma(pattern, texts, behavior="isolated", invert=False):
    keeps = {"keeps_matches": invert, "keeps_gaps": not invert} if behavior == "removed" else {}
    scan = compile_pattern(pattern, tokenizers_members, **keeps)
    oracle = pre_tokenizers.Split(Regex(pattern), behavior, invert)
    for text, words in zip(texts, scanned(scan, texts), strict=True):
        assert words == [word for word, _ in oracle.pre_tokenize_str(text)], (pattern, text)


def check_like_tiktoken(pattern, texts, ranks):
    scan = compile_pattern(pattern, tiktoken_members, is_oniguruma=False, keeps_gaps=False)
    oracle = tiktoken.Encoding("words", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    for text, words in zip(texts, scanned(scan, texts), strict=True):
        assert words == [oracle.decode([each]) for each in oracle.encode_ordinary(text)], (pattern, text)


def substrings(texts):
    """A vocabulary in which every match is one token."""
    found = {text[start:stop] for text in texts for stop in range(len(text) + 1) for start in range(stop)}
    return {word.encode(): rank for rank, word in enumerate(sorted(found))}


def check_some_patterns(seed, check):
    generator, checked = random.Random(seed), 0
    while checked < 25:
        try:
            check(random_pattern(generator))
            checked += 1
        except Unsupported:
            continue


@seeds(3)
def test_random_patterns_against_oniguruma(seed):
    mode = [("isolated", False), ("removed", False), ("removed", True)][seed % 3]
    check_some_patterns(seed, lambda pattern: check_like_oniguruma(pattern, TEXTS, *mode))


@seeds(3)
def test_random_patterns_against_tiktoken(seed):
    texts = [text[:12] for text in TEXTS]
    ranks = substrings(texts)
    check_some_patterns(seed, lambda pattern: check_like_tiktoken(pattern, texts, ranks))


def test_a_dot_that_ignores_case_still_stops_at_a_newline():
    check_like_oniguruma("(?i:s.)", ["s\ns.", "S\n"])


@pytest.mark.parametrize(
    "pattern",
    ["a*", "^a", r"\ba", "(?<=a)b", "(?=ab)a", r"(a)\1", "(?i:ss)", "(?i:s(?:s))", "(?:a?)+b", "a{9000}"],
)
def test_what_an_automaton_cannot_follow_is_refused(pattern):
    with pytest.raises(Unsupported, match="its pattern"):
        compile_pattern(pattern, tokenizers_members)


def test_classes_that_ignore_case_match_one_character_each():
    check_like_oniguruma("(?i:[s][s]|[f]i|s[t])", ["aßa", "aﬁa", "aﬆa", "aSſa"])
