"""One run's inputs, recipe and outputs."""

from dataclasses import dataclass
from typing import Any

import msgspec

from indexed.errors import OptionError
from indexed.format.manifest import Input, Manifest
from indexed.pipeline.recipe import Recipe
from indexed.text.inputs.options import ReadOptions
from indexed.text.inputs.sources import Source


class Fingerprint(msgspec.Struct):
    """All that decides a job's bytes. Workers and engine do not."""

    tokenizer: str
    options: dict[str, Any]
    inputs: list[Input]
    engine: str = ""

    @classmethod
    def of(cls, manifest: Manifest) -> "Fingerprint":
        inputs = [Input(each.path, each.format, each.size, each.version) for each in manifest.inputs]
        return cls(manifest.tokenizer.get("hash", ""), manifest.options, inputs)

    def changed_options(self, earlier: "Fingerprint") -> list[str]:
        names = sorted(self.options.keys() | earlier.options.keys())
        changed = [name for name in names if self.options.get(name) != earlier.options.get(name)]
        return ["tokenizer"] * (self.tokenizer != earlier.tokenizer) + changed

    def unchanged_inputs(self, earlier: "Fingerprint") -> int:
        """How many of the first inputs are as they were. What a pipe holds is never known."""
        pairs = list(zip(self.inputs, earlier.inputs, strict=False))
        return next((n for n, (now, then) in enumerate(pairs) if now != then or now.size is None), len(pairs))

    def difference(self, earlier: "Fingerprint") -> str | None:
        if changed := self.changed_options(earlier):
            if (name := changed[0]) == "tokenizer":
                return "the tokenizer differs"
            return f"{name} was {earlier.options.get(name)!r} and is now {self.options.get(name)!r}"
        same = self.unchanged_inputs(earlier)
        if same < min(len(self.inputs), len(earlier.inputs)):
            now, then = self.inputs[same], earlier.inputs[same]
            return f"input {now.path} " + ("has changed" if now.path == then.path else f"was {then.path}")
        if len(self.inputs) != len(earlier.inputs):
            return f"there were {len(earlier.inputs)} inputs and are now {len(self.inputs)}"
        return None


@dataclass(frozen=True, kw_only=True)
class Job:
    sources: list[Source]
    reading: ReadOptions
    recipe: Recipe
    prefixes: list[str]  # One for each piece that the recipe makes of a unit.
    work_folder: str
    on_error: str = "stop"
    may_be_empty: bool = False

    def __post_init__(self) -> None:
        if self.on_error not in ("stop", "skip"):
            raise OptionError(f"--on-error must be stop or skip, not {self.on_error!r}")
        if len(set(self.prefixes)) < len(self.prefixes):
            raise OptionError(f"two of --json-keys would share one output: {', '.join(self.prefixes)}")

    def fingerprint(self) -> Fingerprint:
        options = {**self.recipe.options(), **self.reading.as_json(), "on_error": self.on_error}
        inputs = [Input(source.label, source.format, source.size, source.version) for source in self.sources]
        return Fingerprint(self.recipe.tokenizer.identity()["hash"], options, inputs, self.recipe.engine.name)
