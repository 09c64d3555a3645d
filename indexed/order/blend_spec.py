"""Which datasets a blend has, and their weights, from each way of writing that down."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from indexed.errors import OptionError


class BlendSpec(NamedTuple):
    """`names` are prefixes, or whatever else the caller gave for each dataset."""

    names: list[Any]
    weights: list[float] | None


def blend_of(data: Any) -> BlendSpec:
    """A blend as Python code gives it: one dataset, a list of them, or a dict of their weights."""
    if isinstance(data, Mapping):
        return BlendSpec(list(data), list(data.values()))
    return BlendSpec(list(data) if isinstance(data, list | tuple) else [data], None)


def parse_blend(words: Sequence[Any], *, strict: bool = False) -> BlendSpec:
    """A blend as Megatron writes it: `[weight, prefix, ...]`. Any other list is all prefixes.

    With `strict`, a list that ends in a weight is refused. Megatron takes that weight for a prefix.
    """
    names = [word.strip() if isinstance(word, str) else word for word in words]
    if not all(map(_is_number, names[::2])):
        return BlendSpec(names, None)
    if len(names) % 2 == 0:
        return BlendSpec(names[1::2], list(map(float, names[::2])))
    if strict:
        raise OptionError(f"the blend {' '.join(map(str, words))} ends in a weight: add its prefix")
    return BlendSpec(names, None)


def parse_data_path(words: Sequence[str]) -> BlendSpec:
    """The words of Megatron's data path flags, which scripts often pass as one string."""
    if len(words) == 1 and len(parts := words[0].split()) > 1 and _is_number(parts[0]):
        return parse_blend(parts)
    return parse_blend(words)


def _is_number(word: Any) -> bool:
    try:
        float(word)
    except (ValueError, TypeError):
        return False
    return True
