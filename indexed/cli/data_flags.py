"""Megatron's flags that describe the training data."""

import argparse
from collections.abc import Sequence

from indexed.cli.tokenizer_flags import tokenizer_from_flags
from indexed.samples.data import Data, open_data, recorded_tokenizer
from indexed.text.tokenizer.base import Tokenizer
from indexed.text.tokenizer.recorded import reload_tokenizer


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


def blend_from_words(words: Sequence[str]) -> list[Data] | dict[Data, float]:
    """`--data-path`: prefixes, or a weight before each prefix. Scripts often pass them as one string."""
    if len(words) == 1 and len(parts := words[0].split()) > 1 and _is_number(parts[0]):
        words = parts
    if len(words) % 2 == 0 and all(map(_is_number, words[::2])):
        return {
            open_data(prefix): float(weight) for weight, prefix in zip(words[::2], words[1::2], strict=True)
        }
    return [open_data(prefix) for prefix in words]


def tokenizer_for(args: argparse.Namespace, data: Data, *, legacy: bool = False) -> Tokenizer:
    """The tokenizer that the flags name, else the one in the manifest."""
    if args.tokenizer or args.tokenizer_type or args.tokenizer_model or args.vocab_file:
        return tokenizer_from_flags(args, legacy=legacy)
    return reload_tokenizer(recorded_tokenizer(data))
