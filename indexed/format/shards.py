"""The names of the datasets that the jobs of one sharded array write, and the check that all are there."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from indexed.errors import MissingFileError, OptionError

_NAME = re.compile(r"(.*)_shard-(\d{5})-of-(\d{5})", re.DOTALL)
_MISSING_SHOWN = 20


class Shard(NamedTuple):
    number: int
    total: int

    @classmethod
    def parse(cls, text: str) -> "Shard":
        match = re.fullmatch(r"(\d{1,5})/(\d{1,5})", str(text))
        if not match or int(match[1]) >= int(match[2]):
            raise OptionError(f"`shard` must be I/N, with I from 0 to N-1 and N below 100,000, not {text!r}")
        return cls(int(match[1]), int(match[2]))

    @property
    def suffix(self) -> str:
        return f"_shard-{self.number:05}-of-{self.total:05}"


def stem_of(prefix: str) -> str | None:
    """What the shards of one dataset have in common. None for a dataset that is no shard."""
    match = _NAME.fullmatch(prefix)
    return match[1].rpartition("/")[2] if match else None


def check_complete(prefixes: Sequence[str]) -> None:
    """Each dataset's shards must all be there, in order."""
    for stem, group in groupby(prefixes, stem_of):
        if stem is None:
            continue
        shards = [Shard(int(m[2]), int(m[3])) for m in map(_NAME.fullmatch, group) if m]
        totals = sorted({shard.total for shard in shards})
        if len(totals) > 1:
            raise OptionError(f"{stem} has shards of {totals[0]} and of {totals[1]}: move one set away")
        numbers = [shard.number for shard in shards]
        if missing := sorted(set(range(totals[0])) - set(numbers)):
            shown = ", ".join(map(str, missing[:_MISSING_SHOWN])) + ", ..." * (len(missing) > _MISSING_SHOWN)
            raise MissingFileError(
                f"{stem} lacks {len(missing)} of its {totals[0]} shards: {shown}. "
                f"Run each again, as with `shard='{missing[0]}/{totals[0]}'`"
            )
        if numbers != list(range(totals[0])) * (len(numbers) // totals[0]):
            raise OptionError(f"the shards of {stem} are out of order, or one is named twice")
