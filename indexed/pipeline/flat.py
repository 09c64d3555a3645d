"""Output as one headerless file of ids."""

from indexed.format.flat import flat_manifest
from indexed.format.manifest import Manifest, write_manifest
from indexed.format.paths import bin_path, manifest_path
from indexed.pipeline.outputs import Finished, Output, Staged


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
