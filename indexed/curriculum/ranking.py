"""Which samples a difficulty admits."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from indexed.curriculum.files import MERGED, open_numbers, read_numbers
from indexed.curriculum.pacing import required
from indexed.curriculum.stamps import SampleIdentity, is_of_other_samples, read_stamp
from indexed.errors import OptionError
from indexed.format.paths import dataset_prefix
from indexed.samples.data import array_digest
from indexed.storage.places import absolute


class Ranking:
    """The sample numbers from easy to hard. A difficulty admits the first so many."""

    def __init__(self, config: Mapping[str, Any], samples: int, identity: SampleIdentity | None) -> None:
        prefix = dataset_prefix(absolute(required(config, "index_to_sample_path")))
        stamp = read_stamp(prefix)
        self.order = read_numbers(prefix)
        if len(self.order) != samples or not 0 <= self.order.min() <= self.order.max() < samples:
            raise OptionError(
                f"{prefix} ranks {len(self.order):,} samples, numbered up to {self.order.max(initial=0):,}, "
                f"but the dataset has {samples:,}: analyze it with the same options as training uses"
            )
        self._high, self._values = required(config, "max_difficulty"), None
        self.digest = array_digest(self.order.astype(np.int64))
        kind = required(config, "difficulty_type")
        if kind == "value":
            self._values = read_numbers(required(config, "index_to_metric_path")).astype(np.int64)
            # The merged file has the same order, but its rows no longer go with the values.
            sizes = open_numbers(prefix).sequence_lengths
            if len(sizes) != len(self._values):
                sizes = open_numbers(prefix.removesuffix(MERGED)).sequence_lengths
            if len(sizes) != len(self._values):
                raise OptionError(f"{prefix} has {len(sizes)} rows for {len(self._values)} values")
            self._ends = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
            self.digest += array_digest(self._values) + array_digest(self._ends)
        elif kind != "percentile":
            raise OptionError(f"difficulty_type must be value or percentile, not {kind!r}")
        if read_stamp(prefix) != stamp:
            raise OptionError(f"{prefix} was replaced while it was read: wait for the analysis to end")
        if identity is not None and is_of_other_samples(prefix, stamp, self.order, identity):
            raise OptionError(
                f"{prefix} ranks other samples: analyze with the same data, seed and options as training "
                "uses, or give the sampler the dataset's length to use this ranking all the same"
            )

    def admitted(self, difficulty: int) -> int:
        if self._values is not None:
            return int(self._ends[self._values.searchsorted(difficulty, "right")])
        return (
            len(self.order)
            if difficulty == self._high
            else max(len(self.order) // self._high * difficulty, 0)
        )
