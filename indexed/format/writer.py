"""The one writer of datasets: their tokens, index, loss mask, manifest and origins.

    with DatasetWriter([DatasetFiles.indexed("data/web")], force=True, inputs=["web.jsonl"]) as writer:
        dataset = writer.stage("data/web", np.uint16)
        dataset.add_documents(np.array([1, 2, 3], np.uint16), lengths=[2, 1])
        dataset.write_index()
        writer.commit()

Nothing appears under a final name before `commit`, which replaces all the files or none.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from indexed.errors import FormatError, OptionError, OutputExistsError
from indexed.format.append import append_dataset
from indexed.format.dtypes import checked_cast
from indexed.format.index import Index
from indexed.format.index_writer import IndexSpool
from indexed.format.manifest import (
    Block,
    LineMark,
    Manifest,
    Skipped,
    Tables,
    file_blocks,
    is_manifest,
    write_manifest,
)
from indexed.format.origins import OriginsWriter
from indexed.format.paths import MASK_SUFFIX, bin_path, idx_path, manifest_path, origins_path
from indexed.storage.atomic import StrPath, check_local
from indexed.storage.commit import Staging
from indexed.storage.places import is_taken, refuse_existing, refuse_inputs

_BUFFER_BYTES = 1 << 20


class DatasetFiles(NamedTuple):
    """A dataset's final names. Its manifest and origins are named after `prefix`."""

    prefix: str
    bin: str
    idx: str | None  # None for a flat file.

    @classmethod
    def indexed(cls, prefix: StrPath) -> "DatasetFiles":
        prefix = os.path.expanduser(prefix)
        return cls(prefix, bin_path(prefix), idx_path(prefix))

    @classmethod
    def flat(cls, path: StrPath) -> "DatasetFiles":
        check_local(path)
        path = os.path.expanduser(path)
        return cls(path.removesuffix(".bin"), path, None)

    @property
    def data(self) -> list[str]:
        return [self.bin] if self.idx is None else [self.idx, self.bin]

    @property
    def records(self) -> list[str]:
        return [manifest_path(self.prefix), origins_path(self.prefix)]


class StagedDataset:
    """One dataset's files while they are written. They lie at `prefix`, and open like any dataset's.

    A caller that has its own way to make a file, as repair has for the index, writes it there.
    """

    def __init__(self, prefix: Path, dtype: DTypeLike, *, multimodal: bool, resources: ExitStack) -> None:
        self.prefix = str(prefix)
        self.dtype = np.dtype(dtype)
        self.bin_path, self.idx_path = bin_path(prefix), idx_path(prefix)
        self._multimodal, self._resources = multimodal, resources
        self._origins: OriginsWriter | None = None

    @cached_property
    def tokens(self) -> BinaryIO:
        return self._resources.enter_context(open(self.bin_path, "wb", buffering=_BUFFER_BYTES))

    @cached_property
    def spool(self) -> IndexSpool:
        spool = IndexSpool(f"{self.prefix}.columns", multimodal=self._multimodal)
        self._resources.callback(spool.close)
        return spool

    def use_tokens(self, path: StrPath, spool: IndexSpool | None = None) -> None:
        """Publish a token file that was written elsewhere on this file system, such as in a workspace."""
        self.bin_path = os.fspath(path)
        if spool is not None:
            self.spool = spool

    def add_tokens(self, ids: np.ndarray) -> None:
        self.tokens.write(checked_cast(ids, self.dtype).data)

    def add_documents(
        self,
        ids: np.ndarray,
        lengths: ArrayLike,
        sequences_per_document: ArrayLike | None = None,
        modes: ArrayLike | None = None,
    ) -> None:
        """Add whole documents. By default each sequence is one."""
        if sequences_per_document is None:
            sequences_per_document = np.ones(np.size(lengths), np.int64)
        self.spool.add(lengths, sequences_per_document, modes)
        self.add_tokens(ids)

    def add_dataset(self, part: Index) -> None:
        """Add all of a dataset that passed `check_appendable`."""
        append_dataset(part, self.tokens, self.spool)

    def add_origins(self, rows: np.ndarray) -> None:
        """Record where the next documents came from, in any order of inputs and lines.

        `rows` come from `origin_rows` or `Origins`. Give one for every document, or none at all.
        """
        if self._origins is None:
            self._origins = OriginsWriter(Path(origins_path(self.prefix)))
            self._resources.callback(self._origins.close)
        self._origins.add(rows)

    def close_tokens(self) -> None:
        if "tokens" in vars(self) or not os.path.exists(self.bin_path):
            self.tokens.close()

    def write_index(self) -> None:
        """End the dataset, and write Megatron's index of it."""
        self.close_tokens()
        if os.path.getsize(self.bin_path) != self.spool.tokens * self.dtype.itemsize:
            raise FormatError("an earlier write to the dataset failed, so it cannot be finalized")
        self.spool.write_index(self.idx_path, self.dtype)

    def write_manifest(
        self,
        manifest: Manifest,
        *,
        skipped: Iterable[Skipped] = (),
        line_marks: Iterable[LineMark] = (),
        bin_blocks: Iterable[Block] | None = None,
    ) -> None:
        """Call it after the index is written. Checksums are computed, unless `bin_blocks` gives them."""
        self.close_tokens()
        if self._origins and self._origins.documents != manifest.totals.documents:
            raise OptionError(
                f"{self._origins.documents} origins were given for {manifest.totals.documents} documents"
            )
        origins = self._origins.finish() if self._origins else msgspec.UNSET
        tables = Tables(
            skipped,
            line_marks,
            file_blocks(self.bin_path) if bin_blocks is None else bin_blocks,
            file_blocks(self.idx_path) if os.path.exists(self.idx_path) else (),
        )
        with open(manifest_path(self.prefix), "wb") as file:
            write_manifest(file, msgspec.structs.replace(manifest, origins=origins), tables)


class DatasetWriter:
    """Writes one or more datasets, and publishes them together. A loss mask is one of them.

    Every name that the commit would replace is checked at the start, and again under the commit's lock:
    - An input is never replaced.
    - An existing dataset is replaced with `force`, or if `may_replace` says so of its prefix.
    - The manifest and the loss mask that this package wrote for the old dataset go with it.
    - Any other file needs `force`.

    `has_manifest=False` is for Megatron's builders, which have no `force`. They leave other tools' files
    alone, and the mask too, which their caller may be writing with a second builder.
    """

    def __init__(
        self,
        outputs: Sequence[DatasetFiles],
        *,
        force: bool = False,
        inputs: Iterable[StrPath] = (),
        may_replace: Callable[[str], bool] = lambda prefix: False,
        has_manifest: bool = True,
    ) -> None:
        self._outputs = {files.prefix: files for files in outputs}
        self._force, self._inputs, self._may_replace = force, list(inputs), may_replace
        self._has_manifest = has_manifest
        self._staged: dict[str, StagedDataset] = {}
        self._resources = ExitStack()
        # Tokens and mask share a lock, so that a writer of one finishes the commit of both.
        names = dict.fromkeys(prefix.removesuffix(MASK_SUFFIX) for prefix in self._outputs)
        self._staging = Staging(*names)
        self.folder = self._staging.folder  # Also for a caller's scratch files.
        try:
            self._check()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "DatasetWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Delete what was not committed."""
        try:
            # A full disk fails the last flush of files that are about to be deleted anyway.
            with suppress(OSError):
                self._resources.close()
        finally:
            self._staging.close()

    def protect(self, inputs: Iterable[StrPath]) -> None:
        """Add inputs that were not known at the start."""
        self._inputs += inputs
        self._check()

    def stage(self, prefix: str, dtype: DTypeLike, *, multimodal: bool = False) -> StagedDataset:
        """Begin one of the outputs. One that is never begun, such as a loss mask, is removed."""
        prefix = self._outputs[os.path.expanduser(prefix)].prefix
        # A staged mask lies beside its staged tokens, as the final one will.
        stem = prefix.removesuffix(MASK_SUFFIX)
        number = [each.removesuffix(MASK_SUFFIX) for each in self._outputs].index(stem)
        place = self._staging.folder_beside(stem) / f"{number}{prefix[len(stem) :]}"
        self._staged[prefix] = StagedDataset(place, dtype, multimodal=multimodal, resources=self._resources)
        return self._staged[prefix]

    def rename(self, prefix: str, files: DatasetFiles) -> None:
        """Give a staged dataset other final names. Megatron's builder learns the index's only at the end."""
        self._outputs[prefix] = files
        if files.idx is not None and os.path.dirname(files.idx) != os.path.dirname(files.bin):
            self._staging.add(files.idx)
            self._staged[prefix].idx_path = str(self._staging.folder_beside(files.idx) / "index")

    def commit(self) -> None:
        """Publish what was staged, in place of all that the old datasets had."""
        files: dict[str, str] = {}
        last: dict[str, str] = {}
        # The tokens' index comes after the mask's, so that no reader finds the tokens without their mask.
        for prefix in sorted(self._staged, key=lambda prefix: not prefix.endswith(MASK_SUFFIX)):
            staged, final = self._staged[prefix], self._outputs[prefix]
            staged.close_tokens()
            if final.idx is None:
                last[staged.bin_path] = final.bin
            else:
                files[staged.bin_path], last[staged.idx_path] = final.bin, final.idx
            records = zip(
                (manifest_path(staged.prefix), origins_path(staged.prefix)), final.records, strict=True
            )
            files |= {path: name for path, name in records if os.path.exists(path)}
        written = {*files.values(), *last.values()}
        stale: list[str] = []

        def check() -> None:
            stale.extend(path for path in self._check() if path not in written)

        self._staging.commit(files, last=last, remove=stale, check=check)

    def _check(self) -> list[str]:
        """Refuse what must not be replaced, and give the existing files that the commit replaces."""
        data = {prefix: _existing(files.data) for prefix, files in self._outputs.items()}
        ours: list[str] = []
        foreign: list[str] = []
        for prefix, files in self._outputs.items():
            if files.idx is None and is_taken(index := idx_path(files.prefix)):
                raise OutputExistsError(
                    f"{index} would be left beside tokens that are not its own: choose another name"
                )
            # A flat file NAME has the same manifest as NAME.bin, and cannot be read without it.
            is_anothers = not data[prefix] and any(map(os.path.isfile, (prefix, bin_path(prefix))))
            if not is_anothers and is_manifest(manifest_path(files.prefix)):
                ours += _existing(files.records)
            elif self._has_manifest:
                foreign += _existing(files.records)
            mask = DatasetFiles.indexed(files.prefix + MASK_SUFFIX)
            # A flat file has no mask, and neither has a dataset that does not exist.
            may_have_mask = files.idx is not None and (data[prefix] or self._force)
            if (
                self._has_manifest
                and may_have_mask
                and mask.prefix not in self._outputs
                and is_manifest(manifest_path(mask.prefix))
            ):
                ours += _existing([*mask.records, *mask.data])
        replaced = [*ours, *foreign, *chain.from_iterable(data.values())]
        refuse_inputs(replaced, self._inputs)
        if not self._force:
            for prefix, paths in data.items():
                if paths and not self._may_replace(prefix):
                    refuse_existing(paths)
            refuse_existing(foreign)
        return replaced


def _existing(paths: Iterable[str]) -> list[str]:
    return list(filter(is_taken, paths))
