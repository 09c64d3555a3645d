"""What was asked: one job's inputs, recipe, outputs and caps."""

from dataclasses import dataclass, field
from typing import Any

from indexed.errors import OptionError
from indexed.format.manifest import Input
from indexed.pipeline.fingerprint import Fingerprint
from indexed.pipeline.outputs import Output
from indexed.pipeline.recipes.base import Recipe
from indexed.text.inputs.options import ReadOptions
from indexed.text.inputs.sources import Source


@dataclass(frozen=True)
class Caps:
    """Where a job ends early. It always ends after a whole document."""

    documents: int | None = None
    tokens: int | None = None
    # For output that is cut to length afterwards: the document that crosses `tokens` is kept.
    reach_tokens: bool = False

    def __post_init__(self) -> None:
        for name, value in (("documents", self.documents), ("tokens", self.tokens)):
            if value is not None and not 0 < value < 2**62:
                raise OptionError(f"`max_{name}` must be between 1 and 2^62, not {value}")

    def __bool__(self) -> bool:
        return self.documents is not None or self.tokens is not None


@dataclass(frozen=True, kw_only=True)
class Job:
    sources: list[Source]
    reading: ReadOptions
    recipe: Recipe
    output: Output
    work_folder: str
    on_error: str = "stop"
    caps: Caps = field(default_factory=Caps)
    more_options: dict[str, Any] = field(default_factory=dict)  # For the fingerprint and the manifest.
    may_be_empty: bool = False

    def __post_init__(self) -> None:
        if self.on_error not in ("stop", "skip"):
            raise OptionError(f"`on_error` must be stop or skip, not {self.on_error!r}")
        if len(set(self.output.prefixes)) < len(self.output.prefixes):
            raise OptionError(f"two of `json_keys` would share one output: {', '.join(self.output.prefixes)}")

    def input_paths(self) -> list[str]:
        """Every file that the job reads. No output may replace one."""
        return [*(source.path for source in self.sources), *self.recipe.files()]

    def fingerprint(self) -> Fingerprint:
        options = {**self.recipe.options(), **self.reading.as_json(), "on_error": self.on_error}
        options |= {"max_documents": self.caps.documents, "max_tokens": self.caps.tokens, **self.more_options}
        inputs = [
            Input(source.label, source.format, source.size, source.version, source.share)
            for source in self.sources
        ]
        return Fingerprint(
            self.recipe.tokenizer.describe().hash or "", options, inputs, self.recipe.engine.name
        )
