"""The settings of the index and of the search, under Megatron's names."""

from dataclasses import dataclass, replace

from indexed.errors import OptionError
from indexed.retro.index_kinds import default_factory, default_training_size, fewest_to_train
from indexed.samples.base import whole_number

INDEX_TYPES = ("faiss-par-add", "faiss-base")


@dataclass(frozen=True, kw_only=True)
class IndexSettings:
    index_type: str = INDEX_TYPES[0]
    index_str: str = ""
    index_ntrain: int | None = None
    index_train_load_fraction: float = 1.0
    index_add_load_fraction: float = 1.0
    index_delete_training_embeddings: bool = True
    index_delete_added_codes: bool = True
    query_ef_search: int = 256
    query_nprobe: int | None = None
    query_num_neighbors_query: int = 200
    query_num_neighbors_save: int = 20

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            option = f"`{name}`"
            if name.endswith("fraction"):
                if not 0 < value <= 1:
                    raise OptionError(f"{option} must be above 0 and at most 1, not {value}")
            elif value is not None and (name.startswith("query") or name == "index_ntrain"):
                vars(self)[name] = whole_number(option, value, at_least=1, below=2**31)
        if self.index_type not in INDEX_TYPES:
            raise OptionError(f"`index_type` must be {' or '.join(INDEX_TYPES)}, not {self.index_type!r}")
        if self.query_num_neighbors_save > self.query_num_neighbors_query:
            raise OptionError(
                f"`query_num_neighbors_save={self.query_num_neighbors_save}` is more than the "
                f"{self.query_num_neighbors_query} searched for: raise `query_num_neighbors_query`"
            )

    def for_chunks(self, chunks: int) -> "IndexSettings":
        """With the defaults that depend on the number of training chunks."""
        factory = self.index_str or default_factory(chunks)
        return replace(
            self, index_str=factory, index_ntrain=self.index_ntrain or default_training_size(factory, chunks)
        )

    def check_training_size(self, loaded: int, chunks: int) -> None:
        if loaded < (needed := fewest_to_train(self.index_str)):
            raise OptionError(
                f"too few chunks for the index {self.index_str}: it trains on at least {needed:,}, and would "
                f"get {loaded:,} of the {chunks:,} training chunks. Leave out `index_str` to have one "
                "chosen, or raise `index_ntrain` or `index_train_load_fraction`"
            )
