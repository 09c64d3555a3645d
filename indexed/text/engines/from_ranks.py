"""Translates a tiktoken encoding into a program."""

from itertools import pairwise

from indexed.text.engines.characters import learn_normalizer, tiktoken_members
from indexed.text.engines.models import Model, merges_by_spelling
from indexed.text.engines.patterns import compile_pattern
from indexed.text.engines.program import Program
from indexed.text.engines.stages import SplitAtTokens, Stage, Token, Unsupported
from indexed.text.tokenizer.base import RanksBackend


def translate(backend: RanksBackend) -> Program:
    ranks, stages = backend.ranks, list[Stage]()
    if not all(bytes([byte]) in ranks for byte in range(256)):
        raise Unsupported("its vocabulary lacks some bytes")
    if any(longer.startswith(shorter) for shorter, longer in pairwise(sorted(backend.specials))):
        raise Unsupported("one of its special tokens starts with another, and tiktoken may take either")
    if backend.normalize:
        stages.append(learn_normalizer(backend.normalize))
    if backend.reference_only:
        stages.append(SplitAtTokens.marking(backend.reference_only))
    if backend.specials:
        stages.append(SplitAtTokens.of([Token(name.encode(), id) for name, id in backend.specials.items()]))
    stages.append(compile_pattern(backend.pattern, tiktoken_members, is_oniguruma=False, keeps_gaps=False))
    merges = merges_by_spelling(ranks, ranks)
    return Program(
        stages, Model.byte_bpe(ranks, merges, id_limit=max(ranks.values()) + 1, takes_whole_words=True)
    )
