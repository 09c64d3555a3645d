"""Megatron's flags that describe the training data."""

import argparse
from collections.abc import Sequence

from indexed.cli.tokenizer_flags import tokenizer_from_flags
from indexed.samples.data import Data, checked_tokenizer, open_data, recorded_tokenizer
from indexed.text.tokenizer.base import Tokenizer
from indexed.text.tokenizer.recorded import reload_tokenizer


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


def names_and_weights(words: Sequence[str]) -> tuple[list[str], list[float] | None]:
    """`--data-path`: prefixes, or a weight before each prefix. Scripts often pass them as one string."""
    if len(words) == 1 and len(parts := words[0].split()) > 1 and _is_number(parts[0]):
        words = parts
    names = [word.strip() for word in words]
    if len(names) % 2 == 0 and all(map(_is_number, names[::2])):
        return names[1::2], list(map(float, names[::2]))
    return names, None


def blend_from_words(words: Sequence[str]) -> list[Data] | dict[Data, float]:
    """Each prefix is opened anew, so one that is listed twice stays two datasets, as in Megatron."""
    names, weights = names_and_weights(words)
    data = [open_data(name) for name in names]
    return data if weights is None else dict(zip(data, weights, strict=True))


def names_a_tokenizer(args: argparse.Namespace) -> bool:
    return bool(args.tokenizer or args.tokenizer_type or args.tokenizer_model or args.vocab_file)


def tokenizer_for(args: argparse.Namespace, data: Data, *, legacy: bool = False) -> Tokenizer:
    """The tokenizer that the flags name, else the one in the manifest."""
    if names_a_tokenizer(args):
        return checked_tokenizer(tokenizer_from_flags(args, legacy=legacy), data)
    return reload_tokenizer(recorded_tokenizer(data))
