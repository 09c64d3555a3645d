"""How input files are to be read."""

import codecs
from dataclasses import asdict, dataclass
from typing import Any

from indexed.errors import OptionError

MAX_RECORD_BYTES = 256_000_000


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    keys: tuple[str, ...] = ("text",)
    encoding: str = "utf-8"
    max_record_bytes: int = MAX_RECORD_BYTES
    drop_undecodable: bool = False  # Yuan's rule; otherwise such a line is an error.

    def __post_init__(self) -> None:
        if not self.keys or len(set(self.keys)) < len(self.keys):
            raise OptionError(f"--json-keys must name each key once, not {list(self.keys)}")
        if not 0 < self.max_record_bytes < 2**62:
            raise OptionError(f"--max-record-bytes must be between 1 and 2^62, not {self.max_record_bytes}")
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise OptionError(f"--encoding {self.encoding!r} is not a text encoding") from None
        object.__setattr__(self, "encoding", codecs.lookup(self.encoding).name.removesuffix("-sig"))

    def as_json(self) -> dict[str, Any]:
        options = asdict(self)
        return {"json_keys": list(options.pop("keys")), **options}
