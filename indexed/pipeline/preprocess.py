"""The front door of the pipeline."""

import os
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import fields
from functools import partial
from typing import Any

from numpy.typing import DTypeLike

from indexed.errors import IndexedWarning, OptionError, TokenizerError
from indexed.executors.choice import choose_executor
from indexed.format.dtypes import token_dtype, writable_dtype
from indexed.format.flat import flat_dtype
from indexed.format.shards import Shard
from indexed.pipeline.caps import Caps
from indexed.pipeline.chat import ChatOptions, ChatRecipe, chat_tokenizer
from indexed.pipeline.encoding import OnProgress
from indexed.pipeline.job import Job
from indexed.pipeline.layout import Layout, combined, named_after
from indexed.pipeline.npy import Opened, build_npy
from indexed.pipeline.recipe import Splitter, TextRecipe
from indexed.pipeline.run import run_job
from indexed.pipeline.shape import Shape
from indexed.pipeline.sharding import shard_of
from indexed.pipeline.summary import Summary
from indexed.storage.atomic import StrPath
from indexed.text.engines import choose_engine
from indexed.text.inputs.hub import is_dataset
from indexed.text.inputs.opening import READING_OPTIONS, open_inputs
from indexed.text.sentences import load_splitter
from indexed.text.tokenizer import Tokenizer, load_tokenizer

MORE_OPTIONS = (*READING_OPTIONS, *(each.name for group in (Shape, ChatOptions) for each in fields(group)))
_TOKENIZER_HINT = "; a tokenizer's options go in tokenizer=load_tokenizer(...)"


def _check_eod(tokenizer: Tokenizer) -> None:
    if tokenizer.eod is None:
        raise TokenizerError(f"{tokenizer.name} has no end-of-document token: name one with --eod-token")
    if tokenizer.trailing_ids[-1:] == (tokenizer.eod,):
        warnings.warn(
            f"{tokenizer.name} already ends each text with id {tokenizer.eod}, so --append-eod doubles it, "
            "as in Megatron. Leave out --append-eod, or give --tokenizer-hf-no-include-special-tokens.",
            IndexedWarning,
            stacklevel=4,
        )


def _recipe(
    tokenizer: Tokenizer,
    kind: str,
    *,
    append_eod: bool,
    dtype: DTypeLike | None,
    engine: str,
    splitter: Splitter | None,
    chat: ChatOptions,
) -> TextRecipe:
    make: Callable[..., TextRecipe] = TextRecipe
    if chat.keys():
        tokenizer = chat_tokenizer(tokenizer)
        make = partial(ChatRecipe, template=chat.template_for(tokenizer))
    # Rows need something between documents, unless the tokenizer puts it there itself.
    append_eod = append_eod or (kind == "npy" and tokenizer.trailing_ids[-1:] != (tokenizer.eod,))
    if append_eod:
        _check_eod(tokenizer)
    fitting = token_dtype(tokenizer.vocab_size) if kind == "indexed" else flat_dtype(tokenizer.vocab_size)
    return make(
        tokenizer=tokenizer,
        dtype=fitting if dtype is None else writable_dtype(dtype),
        engine=choose_engine(tokenizer, engine),
        append_eod=append_eod,
        splitter=splitter,
    )


def _taken(options: dict[str, Any], group: Any) -> dict[str, Any]:
    return {each.name: options.pop(each.name) for each in fields(group) if each.name in options}


def _validation(shape: Shape, names: list[str], options: dict[str, Any]) -> Opened | None:
    if shape.val_input is not None:
        # These choose within the training dataset.
        unpinned: dict[str, Any] = dict.fromkeys(("split", "dataset_config", "dataset_revision"))
        return open_inputs(shape.val_input, **options | unpinned)
    if shape.val_split is None:
        return None
    if not all(map(is_dataset, names)):
        raise OptionError("--val-split needs a Hugging Face dataset as --input; for files, give --val-input")
    return open_inputs(names, **options | {"split": shape.val_split})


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
    **options: Any,
) -> Summary:
    """Tokenize files, folders or globs into `{output_prefix}_{key}_{document|sentence}.bin/.idx`.

    Each option means what the flag of that name does; `indexed preprocess --help` describes them.
    `tokenizer` is a name, a path or the result of `load_tokenizer`, and GPT-2 by default.
    `options` are those for reading, such as `json_keys`, for flat files, such as `output_format`,
    and for conversations, such as `chat_key`.
    """
    started = time.perf_counter()
    if unknown := next((name for name in options if name not in MORE_OPTIONS), None):
        raise TypeError(f"preprocess() got an unexpected keyword argument {unknown!r}{_TOKENIZER_HINT}")
    shape, chat = Shape(**_taken(options, Shape)), ChatOptions(**_taken(options, ChatOptions))
    if keys := chat.keys():
        if (
            split_sentences
            or shape.output_format != "indexed"
            or options.get("json_keys", "text") not in ("text", ["text"])
        ):
            raise OptionError(
                "conversations go with none of --json-keys, --split-sentences and --output-format"
            )
        options |= {"json_keys": keys, "raw_values": True}
    shape.check(sharded=shard is not None, split_sentences=split_sentences)
    kind, cut = shape.output_format, shape.cut(max_tokens)
    names = [os.fspath(name) for name in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
    sources, reading = open_inputs(names, **options)
    val = _validation(shape, names, options)
    pool = choose_executor(executor, workers=workers, ray_address=ray_address)
    splitter = load_splitter(lang, keep_newlines=keep_newlines) if split_sentences else None
    recipe = _recipe(
        load_tokenizer(tokenizer),
        kind,
        append_eod=append_eod,
        dtype=dtype,
        engine=engine,
        splitter=splitter,
        chat=chat,
    )
    caps = Caps(max_documents, max_tokens)
    layout = Layout(reading=reading, recipe=recipe, flat=kind != "indexed", on_error=on_error, caps=caps)
    given = None if output_prefix is None else os.path.expanduser(output_prefix)
    prefix = named_after(sources) if given is None else given

    def run(job: Job, force: bool) -> Summary:
        return run_job(job, pool, force=force, progress=progress, started=started)

    with pool:
        if cut:
            dataset = " ".join(names).encode(errors="backslashreplace").decode()
            return build_npy(layout, sources, val, prefix, cut=cut, dataset=dataset, run=run, force=force)
        if shape.per_file:
            return combined([run(job, force) for job in layout.jobs_per_file(sources, names, given)])
        job = layout.job(sources, prefix.removesuffix(".bin") if layout.flat else prefix)
        return run(job if shard is None else shard_of(job, Shard.parse(shard)), force)
