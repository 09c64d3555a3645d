"""Joining datasets end to end, with their loss masks, manifests and origins."""

import os
from collections.abc import Iterable, Iterator, Sequence

import msgspec
import numpy as np

from indexed.errors import OptionError
from indexed.format.append import check_appendable, megatron_dtype
from indexed.format.discovery import find_datasets
from indexed.format.index import Index
from indexed.format.joinable import Part, manifests_to_join
from indexed.format.manifest import Input, LineMark, Manifest, Skipped, Totals, read_tables
from indexed.format.masks import find_masks, mask_prefix
from indexed.format.origins import UNKNOWN_INPUT, Origins
from indexed.format.paths import dataset_files, dataset_prefix, idx_path
from indexed.format.writer import DatasetFiles, DatasetWriter, StagedDataset
from indexed.storage.atomic import StrPath


def merge(inputs: StrPath | Iterable[StrPath], output_prefix: StrPath, *, force: bool = False) -> str:
    """Join datasets into one, in constant memory, and return its prefix.

    `inputs` are prefixes, folders or globs. Modes are kept if the inputs have them, and so are
    the manifest and the loss mask if each has one. `force` replaces an existing output.
    """
    prefix = dataset_prefix(output_prefix)
    if not os.path.basename(prefix):
        raise OptionError(f"the output prefix {prefix!r} lacks a name: try {os.path.join(prefix, 'merged')}")
    with writer_with_mask(prefix, force=force) as writer:
        parts = [Index(idx_path(found), mmap=False) for found in find_datasets(inputs, output=prefix)]
        writer.protect(path for part in parts for path in dataset_files(part.prefix))
        stage_merged(writer, prefix, parts)
        writer.commit()
    return prefix


def writer_with_mask(prefix: str, *, force: bool) -> DatasetWriter:
    """A mask left beside the new tokens could pass for theirs, so it is replaced or removed with them."""
    return DatasetWriter([DatasetFiles.indexed(each) for each in (prefix, mask_prefix(prefix))], force=force)


def stage_merged(writer: DatasetWriter, prefix: str, parts: Sequence[Index]) -> None:
    masks = find_masks(parts)
    _stage_joined(writer, prefix, parts)
    if masks:
        _stage_joined(writer, mask_prefix(prefix), masks)


def _stage_joined(writer: DatasetWriter, prefix: str, parts: Sequence[Index]) -> None:
    dtype = megatron_dtype(parts[0])
    multimodal = any(part.has_modes for part in parts)
    for part in parts:
        check_appendable(part, dtype, multimodal=multimodal)
    manifests = manifests_to_join(parts)
    staged = writer.stage(prefix, dtype, multimodal=multimodal)
    for part in parts:
        staged.add_dataset(part)
    staged.write_index()
    if manifests:
        _write_joined_manifest(staged, manifests)


def _joined_inputs(parts: list[Part]) -> tuple[list[Input], list[tuple[int, int]]]:
    """The inputs, with a file that shards divided made whole again.

    Also, for each part, the number of its first input, and the lines of that input in earlier parts.
    """
    inputs: list[Input] = []
    starts = []
    for _, manifest in parts:
        own, start = manifest.inputs, (len(inputs), 0)
        if (
            inputs
            and own
            and (before := inputs[-1].share)
            and (share := own[0].share)
            and before[1] == share[0]
        ):
            head = inputs.pop()
            start, joined = (len(inputs), head.lines), (before[0], share[1])
            sums = {
                name: getattr(head, name) + getattr(own[0], name)
                for name in ("documents", "skipped", "lines")
            }
            own = [
                msgspec.structs.replace(head, share=None if joined == (0, head.size) else joined, **sums),
                *own[1:],
            ]
        starts.append(start)
        inputs += own
    return inputs, starts


def _skipped(parts: list[Part], starts: list[tuple[int, int]]) -> Iterator[Skipped]:
    for (prefix, _), (first_input, lines) in zip(parts, starts, strict=True):
        for number, line, cause in read_tables(prefix).skipped:
            yield Skipped(first_input + number, line + lines * (number == 0), cause)


def _line_marks(parts: list[Part], starts: list[tuple[int, int]]) -> Iterator[LineMark]:
    documents = 0
    for (prefix, manifest), (_, lines) in zip(parts, starts, strict=True):
        for document, line, exact in read_tables(prefix).line_marks:
            yield LineMark(
                documents + document, line + lines * (document < manifest.inputs[0].documents), exact
            )
        documents += manifest.totals.documents


def _origins(parts: list[Part], starts: list[tuple[int, int]]) -> Iterator[np.ndarray]:
    for (prefix, manifest), (first_input, lines) in zip(parts, starts, strict=True):
        origins = Origins(prefix, manifest)
        origins.check()  # The joined file gets a new checksum, which would hide damage.
        for rows in origins.blocks():
            rows["line"][rows["input"] == 0] += lines
            rows["input"][rows["input"] != UNKNOWN_INPUT] += first_input
            yield rows


def _write_joined_manifest(staged: StagedDataset, parts: list[Part]) -> None:
    manifests = [manifest for _, manifest in parts]
    first = manifests[0]
    engines = sorted({manifest.engine.get("name", "unknown") for manifest in manifests})
    inputs, starts = _joined_inputs(parts)
    head = Manifest(
        dtype=first.dtype,
        tokenizer=first.tokenizer,
        engine=first.engine if len(engines) == 1 else {"name": ", ".join(engines), "reason": None},
        options={
            name: value
            for name, value in first.options.items()
            if not name.startswith("shard")
            and all(manifest.options.get(name) == value for manifest in manifests)
        },
        totals=Totals(
            *map(sum, zip(*(msgspec.structs.astuple(each.totals) for each in manifests), strict=True))
        ),
        inputs=inputs,
    )
    is_in_input_order = not any(manifest.origins for manifest in manifests)
    if not is_in_input_order:
        for rows in _origins(parts, starts):
            staged.add_origins(rows)
    staged.write_manifest(
        head,
        skipped=_skipped(parts, starts),
        line_marks=_line_marks(parts, starts) if is_in_input_order else (),
        # Carried over, not computed again, so that damage to a part still shows in the merged dataset.
        bin_blocks=(block for prefix, _ in parts for block in read_tables(prefix).bin_blocks),
    )
