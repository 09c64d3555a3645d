"""The manifest of a merged dataset, joined from those of its parts."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from indexed.errors import IndexedWarning, OptionError
from indexed.format.index import Index
from indexed.format.manifest import (
    LineMark,
    Manifest,
    Skipped,
    Tables,
    Totals,
    file_blocks,
    manifest_of,
    read_tables,
    write_manifest,
)

Part = tuple[str, Manifest]


def manifests_to_join(parts: Sequence[Index]) -> list[Part] | None:
    """Each part's prefix and manifest, or None if one has none. Refuses a mix of tokenizers."""
    known = [(part.prefix, manifest) for part in parts if (manifest := manifest_of(part))]
    for prefix, manifest in known[1:]:
        first_prefix, first = known[0]
        if manifest.tokenizer.get("hash") != first.tokenizer.get("hash"):
            raise OptionError(
                f"{first_prefix} and {prefix} were made with different tokenizers or tokenizer options "
                f"({first.tokenizer.get('name')}, {manifest.tokenizer.get('name')}). "
                "If their ids do mean the same, move one manifest away"
            )
    if len({manifest.options.get("append_eod") for _, manifest in known}) > 1:
        warnings.warn("only some of these datasets were made with --append-eod", IndexedWarning, stacklevel=3)
    return known if len(known) == len(parts) else None


def _skipped(parts: list[Part]) -> Iterator[Skipped]:
    inputs = 0
    for prefix, manifest in parts:
        yield from (row._replace(input=inputs + row.input) for row in read_tables(prefix).skipped)
        inputs += len(manifest.inputs)


def _line_marks(parts: list[Part]) -> Iterator[LineMark]:
    documents = 0
    for prefix, manifest in parts:
        yield from (row._replace(document=documents + row.document) for row in read_tables(prefix).line_marks)
        documents += manifest.totals.documents


def write_joined_manifest(path: Path, parts: list[Part], staged_idx: Path) -> Path:
    manifests = [manifest for _, manifest in parts]
    first = manifests[0]
    engines = sorted({manifest.engine["name"] for manifest in manifests})
    head = Manifest(
        dtype=first.dtype,
        tokenizer=first.tokenizer,
        engine=first.engine if len(engines) == 1 else {"name": ", ".join(engines), "reason": None},
        options={
            name: value
            for name, value in first.options.items()
            if all(manifest.options.get(name) == value for manifest in manifests)
        },
        totals=Totals(
            *map(sum, zip(*(msgspec.structs.astuple(each.totals) for each in manifests), strict=True))
        ),
        inputs=[source for manifest in manifests for source in manifest.inputs],
    )
    # Carried over, not computed again, so that damage to a part still shows in the merged dataset.
    token_blocks = (block for prefix, _ in parts for block in read_tables(prefix).bin_blocks)
    with open(path, "wb") as file:
        write_manifest(
            file, head, Tables(_skipped(parts), _line_marks(parts), token_blocks, file_blocks(staged_idx))
        )
    return path
