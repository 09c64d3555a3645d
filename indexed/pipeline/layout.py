"""Where a run's outputs go, and the job for each."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from indexed.errors import OptionError
from indexed.format.flat import check_flat_target
from indexed.pipeline.caps import Caps
from indexed.pipeline.chat import ChatRecipe, MaskedOutput
from indexed.pipeline.flat import FlatOutput
from indexed.pipeline.job import Job
from indexed.pipeline.outputs import IndexedOutput, Output
from indexed.pipeline.recipe import TextRecipe
from indexed.pipeline.summary import Summary
from indexed.text.inputs.options import ReadOptions
from indexed.text.inputs.sources import Source, split_endings

RunJob = Callable[[Job, bool], Summary]  # The second argument is `force`.


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What all the jobs of a run have in common."""

    reading: ReadOptions
    recipe: TextRecipe
    flat: bool
    on_error: str
    caps: Caps

    def job(self, sources: list[Source], prefix: str) -> Job:
        return Job(
            sources=sources,
            reading=self.reading,
            recipe=self.recipe,
            output=self._output(prefix),
            work_folder=f"{prefix}.partial",
            on_error=self.on_error,
            caps=self.caps,
            more_options={"output_format": "flat"} if self.flat else {},
        )

    def jobs_per_file(self, sources: list[Source], names: Sequence[str], folder: str | None) -> list[Job]:
        """`folder` mirrors the deepest folder that holds all of `names`. Without it, outputs join inputs."""
        if odd := next((each for each in sources if not os.path.isfile(each.path)), None):
            raise OptionError(f"--per-file mirrors local files, and {odd.path} is not one")
        named = (re.sub(r"[^/]*[*?[].*", "", name) or "." for name in map(os.path.expanduser, names))
        folders = [os.path.dirname(source.path) for source in sources]
        root = os.path.commonpath([*folders, *map(os.path.abspath, filter(os.path.isdir, named))])
        inputs = {os.path.realpath(source.path) for source in sources}
        jobs, owners = [], dict[str, str]()
        for source, parent in zip(sources, folders, strict=True):
            below = os.path.relpath(os.path.join(parent, split_endings(source.path)[0]), root)
            job = self.job([source], os.path.join(folder or root, below))
            for path in (path for prefix in job.output.prefixes for path in job.output.data_files(prefix)):
                if path in owners:
                    raise OptionError(f"{owners[path]} and {source.path} would share {path}: rename one")
                if os.path.realpath(path) in inputs:
                    raise OptionError(f"{path} is both an input and an output: give another --output-prefix")
                owners[path] = source.path
            jobs.append(replace(job, may_be_empty=True))
        return jobs

    def _output(self, prefix: str) -> Output:
        prefixes = [f"{prefix}_{key.replace(os.sep, '_')}" for key in self.reading.keys]
        if isinstance(self.recipe, ChatRecipe):
            return MaskedOutput.at(f"{prefixes[-1]}_document")
        if not self.flat:
            level = "sentence" if self.recipe.splitter else "document"
            return IndexedOutput([f"{each}_{level}" for each in prefixes])
        if prefix.endswith(os.sep):
            raise OptionError(f"--output-prefix {prefix} is a folder: add a name, or give --per-file")
        prefixes = prefixes if len(prefixes) > 1 else [prefix]
        for each in prefixes:
            check_flat_target(each)
        return FlatOutput(prefixes)


def named_after(sources: list[Source]) -> str:
    """The one input's name without its endings, or the name of the folder that holds them all."""
    if len(sources) == 1:
        return split_endings(sources[0].path)[0]
    return (
        os.path.basename(os.path.commonpath([os.path.join("/", source.label) for source in sources]))
        or "corpus"
    )


def combined(summaries: Sequence[Summary]) -> Summary:
    """One summary of jobs that ran one after another, on one clock."""
    return replace(
        summaries[-1],
        datasets=[dataset for each in summaries for dataset in each.datasets],
        files=[path for each in summaries for path in each.files],
        inputs=sum(each.inputs for each in summaries),
        skipped=sum(each.skipped for each in summaries),
        notes=list(dict.fromkeys(note for each in summaries for note in each.notes)),
        bytes_read=sum(each.bytes_read for each in summaries),
        already_finished=all(each.already_finished for each in summaries),
    )
