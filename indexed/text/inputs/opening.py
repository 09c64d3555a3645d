"""From the user's options to sources, and the way to read them."""

from collections.abc import Iterable, Sequence

from indexed.errors import OptionError
from indexed.storage.atomic import StrPath
from indexed.text.inputs.options import MAX_RECORD_BYTES, ReadOptions
from indexed.text.inputs.sources import Source, find_sources


def open_inputs(
    inputs: StrPath | Iterable[StrPath],
    *,
    json_keys: str | Sequence[str] = "text",
    input_format: str | None = None,
    encoding: str = "utf-8",
    max_record_bytes: int = MAX_RECORD_BYTES,
) -> tuple[list[Source], ReadOptions]:
    keys = (json_keys,) if isinstance(json_keys, str) else tuple(json_keys)
    reading = ReadOptions(keys=keys, encoding=encoding, max_record_bytes=max_record_bytes)
    sources = find_sources(inputs, input_format)
    if len(keys) > 1 and (text := next((source for source in sources if source.format == "text"), None)):
        raise OptionError(
            f"{text.path} is plain text, which has one field, not {len(keys)} as in --json-keys"
        )
    return sources, reading
