"""All the checks of one .bin/.idx pair, against each other and against the manifest."""

import numpy as np

from indexed.audit.damage.contents import Progress, checkable_bytes, checksum_findings, content_findings
from indexed.audit.damage.findings import Affected, Finding, Kind
from indexed.audit.damage.record import Record, read_record
from indexed.audit.damage.remains import Cursor, Locator, Remains
from indexed.audit.damage.structure import open_index, structure_findings, without_advice
from indexed.audit.damage.tokens import Tokens
from indexed.audit.damage.uncounted import UncountedEods, find_uncounted_eods
from indexed.audit.words import counted
from indexed.errors import FormatError, MissingFileError
from indexed.format.index import Index
from indexed.format.paths import bin_path, idx_path, manifest_path
from indexed.storage.source import ByteSource, open_source

_MISLEADING = {Kind.HEADER, Kind.LENGTHS, Kind.DOCUMENT_INDEX}
_STALE = {Kind.CHECKSUM, Kind.IDS}


class Survey:
    """Making one runs the checks. `id_limit` overrides the manifest's vocabulary size."""

    def __init__(self, prefix: str, id_limit: int | None = None, progress: Progress | None = None) -> None:
        self.prefix = prefix
        self.findings: list[Finding] = []
        self.checked: list[str] = []
        self.unchecked: list[str] = []
        self.uncounted: UncountedEods | None = None
        self.record = self._read_record()
        self.is_flat = self.record is not None and not self.record.idx_size
        self.bin, self.idx = self._open(bin_path(prefix)), self._open(idx_path(prefix))
        opened = open_index(self.idx, self.bin) if self.idx else None
        self.index = opened if isinstance(opened, Remains) else None
        if isinstance(opened, Finding):
            self.findings.append(opened)
        elif opened:
            self.findings += structure_findings(opened)
            self.checked += ["index"] * opened.has_lengths
        if self.record and self.idx:
            self._check_index_against(self.record, self.idx)
        if self.bin:
            self._check_size(self.bin)
            self._check_contents(self.bin, id_limit, progress)
        if self.record and self.index and not self.index.is_cut:
            self._check_totals(self.record, self.index)
        if not self.findings and not self.is_flat:
            self._check_opening()

    def kinds(self, path: str | None = None) -> set[Kind]:
        return {finding.kind for finding in self.findings if path in (None, finding.file)}

    @property
    def has_outline(self) -> bool:
        """Whether the index has lengths and boundaries that can be right."""
        return bool(self.index and self.index.has_lengths and not self.kinds() & _MISLEADING)

    def _add(self, kind: Kind, path: str, message: str, documents: Affected | None = None) -> None:
        self.findings.append(Finding(kind, path, message, documents))

    def _read_record(self) -> Record | None:
        try:
            return read_record(self.prefix)
        except FormatError as error:
            self._add(Kind.MANIFEST, manifest_path(self.prefix), str(error))
            return None

    def _open(self, path: str) -> ByteSource | None:
        is_optional = self.is_flat and path.endswith(".idx")
        try:
            source = open_source(path)
        except (MissingFileError, FormatError) as error:
            if not is_optional:
                self._add(Kind.MISSING_FILE, path, str(error))
            return None
        self.is_flat &= not is_optional
        return source

    def _check_index_against(self, record: Record, idx: ByteSource) -> None:
        if idx.size >= record.idx_size:
            for finding in self.findings:
                if finding.kind == Kind.CUT_COPY:  # All its bytes are there, so its counts are wrong.
                    finding.kind, finding.documents = Kind.HEADER, None
                    finding.message = finding.message.replace("is cut short", "is damaged")
        self.findings += checksum_findings(idx, record.tables.idx_blocks)
        if idx.size != record.idx_size and not self.kinds(idx.path):
            message = f"{idx.path} has {idx.size:,} bytes, but the manifest says {record.idx_size:,}"
            self._add(Kind.CHECKSUM, idx.path, message)

    def _check_size(self, data: ByteSource) -> None:
        index, recorded = self.index, self.record.bin_size if self.record else None
        if not index or not self.has_outline:
            if recorded is not None:
                self._compare_size(data, recorded, "the manifest")
            return
        width = index.dtype.itemsize
        needed = index.tokens * width
        if needed == data.size:
            return
        if Kind.POINTERS in self.kinds():
            # Either column may be wrong, so only the manifest can tell what the size should be.
            if recorded is not None:
                self._compare_size(data, recorded, "the manifest")
            return
        if found := find_uncounted_eods(index, Tokens(data, index.dtype, index.id_shift)):
            self.uncounted = found
            first = Cursor(index.document_ends())(np.array([found.first_sequence]))[0]
            message = (
                f"{index.idx.path} leaves out the EOD (id {found.eod}) of {counted(found.count, 'document')}"
                ", as Megatron's --append-eod did before August 2023. Later documents are read shifted"
            )
            self._add(Kind.UNCOUNTED_EOD, index.idx.path, message, Affected.between(first, index.documents))
            needed += found.count * width
        elif recorded == data.size:
            message = (
                f"the lengths in {index.idx.path} call for {needed:,} bytes of tokens, not {data.size:,}"
            )
            self._add(Kind.LENGTHS, index.idx.path, message)
            return
        self._compare_size(data, needed, "its index", index)

    def _compare_size(self, data: ByteSource, needed: int, whose: str, index: Remains | None = None) -> None:
        message = f"{data.path} has {data.size:,} bytes, but {whose} calls for {needed:,}"
        if data.size > needed:
            self._add(Kind.SURPLUS, data.path, message)
        elif data.size < needed:
            lost = None
            if index:
                lengths = self.uncounted.lengths() if self.uncounted else index.length_blocks()
                first = Locator(index, lengths)(np.array([data.size // index.dtype.itemsize]))[0]
                lost = Affected.between(first, index.documents)
            self._add(Kind.CUT_COPY, data.path, message, lost)

    def _check_contents(self, data: ByteSource, id_limit: int | None, progress: Progress | None) -> None:
        record, index = self.record, self.index
        dtype = index.dtype if index else record.dtype if record else None
        id_limit = id_limit or (record.vocab_size if record else None)
        if dtype is None or (record and record.dtype != dtype):
            self.unchecked.append("ids, since their dtype is in doubt")
        elif dtype.kind == "f":
            self.unchecked.append(f"ids, since the values are {dtype}")
        elif not id_limit:
            self.unchecked.append("ids, for want of a vocabulary size: give --vocab-size or --tokenizer")
        else:
            self.checked.append(f"ids below {id_limit:,}")
        checks_ids = not self.unchecked
        blocks = record.tables.bin_blocks if record else []
        if not record:
            self.unchecked.append("checksums, for want of a manifest: a changed token may go unnoticed")
        else:
            self.checked.append("checksums")
            if (covered := checkable_bytes(data.size, blocks)) < data.size < record.bin_size:
                self.unchecked.append(
                    f"the last {data.size - covered:,} bytes: their checksum's block is cut"
                )
        if record or checks_ids:
            tokens = Tokens(data, dtype or np.dtype(np.uint8), index.id_shift if index else 0)
            locates = self.has_outline and not self.uncounted
            self.findings += content_findings(
                tokens,
                blocks,
                id_limit=id_limit if checks_ids else None,
                index=index if locates else None,
                progress=progress,
            )

    def _check_totals(self, record: Record, index: Remains) -> None:
        totals, path = record.manifest.totals, manifest_path(self.prefix)
        recorded = (record.dtype, totals.documents, totals.sequences, totals.tokens)
        differs = recorded != (index.dtype, index.documents, index.sequences, index.tokens)
        if self.bin and self.bin.size != record.bin_size and not self.kinds(self.bin.path):
            message = (
                f"{self.bin.path} has {self.bin.size:,} bytes, but the manifest says {record.bin_size:,}"
            )
            self._add(Kind.CHECKSUM, self.bin.path, message)
        if differs and not self.kinds(index.idx.path):
            self._add(Kind.MANIFEST, path, f"{path} has the right checksums but wrong totals: remove it")
        elif differs and Kind.CHECKSUM in self.kinds(bin_path(self.prefix)) and self.kinds() <= _STALE:
            message = f"{path} fits neither file. If another tool rewrote the dataset, remove the manifest"
            self.findings = [Finding(Kind.MANIFEST, path, message)]

    def _check_opening(self) -> None:
        """The reader has checks of its own, such as that two objects come from one upload."""
        try:
            Index(idx_path(self.prefix), mmap=False)
        except FormatError as error:
            self._add(Kind.HEADER, idx_path(self.prefix), without_advice(error))
