"""The front door of the pipeline."""

import os
import time
import warnings
from collections.abc import Iterable
from typing import Any

from numpy.typing import DTypeLike

from indexed.errors import IndexedWarning, TokenizerError
from indexed.executors.choice import choose_executor
from indexed.format.dtypes import token_dtype, writable_dtype
from indexed.format.shards import Shard
from indexed.pipeline.caps import Caps
from indexed.pipeline.encoding import OnProgress
from indexed.pipeline.job import Job
from indexed.pipeline.outputs import IndexedOutput
from indexed.pipeline.recipe import TextRecipe
from indexed.pipeline.run import run_job
from indexed.pipeline.sharding import shard_of
from indexed.pipeline.summary import Summary
from indexed.storage.atomic import StrPath
from indexed.text.engines import choose_engine
from indexed.text.inputs.opening import open_inputs
from indexed.text.inputs.sources import Source, split_endings
from indexed.text.sentences import load_splitter
from indexed.text.tokenizer import Tokenizer, load_tokenizer


def _named_after(sources: list[Source]) -> str:
    """The one input's name without its endings, or the name of the folder that holds them all."""
    if len(sources) == 1:
        return split_endings(sources[0].path)[0]
    return os.path.basename(os.path.commonpath([source.path for source in sources])) or "corpus"


def _check_eod(tokenizer: Tokenizer) -> None:
    if tokenizer.eod is None:
        raise TokenizerError(f"{tokenizer.name} has no end-of-document token: name one with --eod-token")
    if tokenizer.trailing_ids[-1:] == (tokenizer.eod,):
        warnings.warn(
            f"{tokenizer.name} already ends each text with id {tokenizer.eod}, so --append-eod doubles it, "
            "as in Megatron. Leave out --append-eod, or give --tokenizer-hf-no-include-special-tokens.",
            IndexedWarning,
            stacklevel=3,
        )


def preprocess(
    inputs: StrPath | Iterable[StrPath],
    output_prefix: StrPath | None = None,
    *,
    tokenizer: Tokenizer | StrPath | None = None,
    append_eod: bool = False,
    split_sentences: bool = False,
    keep_newlines: bool = False,
    lang: str = "english",
    dtype: DTypeLike | None = None,
    on_error: str = "stop",
    max_documents: int | None = None,
    max_tokens: int | None = None,
    shard: str | None = None,
    workers: int | None = None,
    executor: str = "local",
    ray_address: str | None = None,
    engine: str = "auto",
    force: bool = False,
    progress: OnProgress | None = None,
    **input_options: Any,
) -> Summary:
    """Tokenize files, folders or globs into `{output_prefix}_{key}_{document|sentence}.bin/.idx`.

    Each option means what the flag of that name does; `indexed preprocess --help` describes them.
    `tokenizer` is a name, a path or the result of `load_tokenizer`, and GPT-2 by default.
    """
    started = time.perf_counter()
    sources, reading = open_inputs(inputs, **input_options)
    pool = choose_executor(executor, workers=workers, ray_address=ray_address)
    splitter = load_splitter(lang, keep_newlines=keep_newlines) if split_sentences else None
    reference = load_tokenizer(tokenizer)
    if append_eod:
        _check_eod(reference)
    recipe = TextRecipe(
        tokenizer=reference,
        dtype=token_dtype(reference.vocab_size) if dtype is None else writable_dtype(dtype),
        engine=choose_engine(reference, engine),
        append_eod=append_eod,
        splitter=splitter,
    )
    prefix = _named_after(sources) if output_prefix is None else os.path.expanduser(output_prefix)
    level = "sentence" if split_sentences else "document"
    job = Job(
        sources=sources,
        reading=reading,
        recipe=recipe,
        output=IndexedOutput([f"{prefix}_{key.replace(os.sep, '_')}_{level}" for key in reading.keys]),
        work_folder=f"{prefix}.partial",
        on_error=on_error,
        caps=Caps(max_documents, max_tokens),
    )
    if shard is not None:
        job = shard_of(job, Shard.parse(shard))
    with pool:
        return run_job(job, pool, force=force, progress=progress, started=started)
