"""The kinds of output that a job can have: indexed datasets, with or without a mask, and flat files."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from indexed.errors import FormatError, OutputExistsError
from indexed.format.flat import flat_manifest
from indexed.format.index import Index
from indexed.format.index_writer import IndexSpool
from indexed.format.manifest import Manifest, Tables, file_blocks, manifest_of, write_manifest
from indexed.format.masks import mask_prefix
from indexed.format.paths import bin_path, idx_path, manifest_path
from indexed.pipeline.fingerprint import Fingerprint
from indexed.storage.places import is_file, is_taken


class Finished(NamedTuple):
    """One dataset's complete tokens, in the workspace, and all that is known of them."""

    tokens: Path
    spool: IndexSpool
    manifest: Manifest
    tables: Tables  # Without the blocks of an index.


class Staged(NamedTuple):
    """Files beside the tokens, and their final names. Those in `commits` vouch for the rest."""

    files: dict[Path, str]
    commits: dict[Path, str]


@dataclass(frozen=True)
class Output(ABC):
    prefixes: Sequence[str]  # One for each column that the recipe makes of a unit. Each gets a manifest.

    def with_suffix(self, suffix: str) -> "Output":
        return replace(self, prefixes=[prefix + suffix for prefix in self.prefixes])

    @abstractmethod
    def data_files(self, prefix: str) -> list[str]: ...

    @abstractmethod
    def fitting_manifest(self, prefix: str) -> Manifest | None:
        """The manifest, if it describes the data files, which all exist."""

    @abstractmethod
    def stage(self, prefix: str, finished: Finished) -> Staged: ...

    def is_finished(self, job: Fingerprint) -> bool:
        """Whether this very job's output is there. Raises if the job would replace anything else."""
        reasons = {prefix: self._why_unfinished(prefix, job) for prefix in self.prefixes}
        for prefix, reason in reasons.items():
            for path in self.data_files(prefix):
                if reason and is_taken(path):
                    raise OutputExistsError(
                        f"{path} exists and is not this job's finished output: {reason}. "
                        "Give `force=True` to replace it, or another `output_prefix`"
                    )
        return not any(reasons.values())

    def _why_unfinished(self, prefix: str, job: Fingerprint) -> str | None:
        if not all(map(is_file, self.data_files(prefix))):
            return "a file of the dataset is missing"
        try:
            manifest = self.fitting_manifest(prefix)
        except FormatError as error:
            return str(error)
        if manifest is None:
            return "it has no manifest that fits it"
        earlier = Fingerprint.of(manifest)
        if not manifest.totals.skipped and job.changes_only_error_handling(earlier):
            earlier.options = job.options
        return job.difference(earlier)


class IndexedOutput(Output):
    def data_files(self, prefix: str) -> list[str]:
        return [bin_path(prefix), idx_path(prefix)]

    def fitting_manifest(self, prefix: str) -> Manifest | None:
        return manifest_of(Index(idx_path(prefix), mmap=False))

    def stage(self, prefix: str, finished: Finished) -> Staged:
        index, manifest = finished.tokens.with_suffix(".index"), finished.tokens.with_suffix(".json")
        finished.spool.write_index(index, finished.manifest.dtype)
        with open(manifest, "wb") as file:
            write_manifest(file, finished.manifest, finished.tables._replace(idx_blocks=file_blocks(index)))
        return Staged(
            {finished.tokens: bin_path(prefix), manifest: manifest_path(prefix)}, {index: idx_path(prefix)}
        )


class MaskedOutput(IndexedOutput):
    """A dataset of ids, and beside it one of loss masks."""

    @classmethod
    def at(cls, prefix: str) -> "MaskedOutput":
        return cls([prefix, mask_prefix(prefix)])

    def with_suffix(self, suffix: str) -> Output:
        return self.at(self.prefixes[0] + suffix)


class FlatOutput(Output):
    def data_files(self, prefix: str) -> list[str]:
        return [bin_path(prefix)]

    def fitting_manifest(self, prefix: str) -> Manifest | None:
        return flat_manifest(bin_path(prefix))

    def stage(self, prefix: str, finished: Finished) -> Staged:
        manifest = finished.tokens.with_suffix(".json")
        with open(manifest, "wb") as file:
            write_manifest(file, finished.manifest, finished.tables)
        # The tokens come last, so they never stand beside a manifest that gives another dtype.
        return Staged({manifest: manifest_path(prefix)}, {finished.tokens: bin_path(prefix)})
