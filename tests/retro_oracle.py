"""Runs the Retro of megatron-core 0.15.3 in a process of its own, as it cannot share one with 0.16."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np

ORACLE = Path(__file__).resolve().parents[1] / ".venv/retro-oracle"


def ask(scratch, gpt, bert, **jobs):
    """Each job's result. A job is a function below, with its arguments. The tokenizers are folders."""
    if not (ORACLE / "megatron/core/datasets/retro").is_dir():
        raise RuntimeError(f"megatron-core 0.15.3 is not in {ORACLE}: run `make test`")
    request = json.dumps([scratch, gpt, bert, jobs], default=str)
    environment = os.environ | {"PYTHONPATH": str(ORACLE), "GLOO_SOCKET_IFNAME": "lo"}
    environment["TOKENIZERS_PARALLELISM"] = "false"
    code = f"import runpy; runpy.run_path({__file__!r}, run_name='__main__')"
    done = subprocess.run(
        [sys.executable, "-c", code, request], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(done.stderr[-4000:])
    return json.loads(Path(scratch, "answers.json").read_text())


def tables(tokenizers, folder, blend, split, chunk_length, doc_block_size, ntrain):
    import torch
    from megatron.core import parallel_state
    from megatron.core.datasets.retro.db import build

    torch.cuda.LongTensor = torch.LongTensor
    parallel_state.get_data_parallel_group = lambda: torch.distributed.group.WORLD
    build.ProcessPoolExecutor = lambda max_workers: ThreadPoolExecutor(1)
    build.extract_data_config = lambda _: SimpleNamespace(split=split)
    build.build_db(
        SimpleNamespace(
            retro_project_dir=folder,
            retro_gpt_data_path=blend,
            retro_gpt_chunk_length=chunk_length,
            retro_doc_block_size=doc_block_size,
            retro_index_ntrain=ntrain,
            retro_task_validate=None,
            retro_tokenizers=tokenizers,
        )
    )


def timed_chunks(tokenizers, prefix, rounds, output):
    """The best time of `build_partial_db` on a whole dataset. The valid chunks go to `output`."""
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.datasets.retro.db.build import build_partial_db

    data, gpt, bert = IndexedDataset(prefix), tokenizers.gpt, tokenizers.bert
    config = SimpleNamespace(chunk_length=64, gpt_eod=gpt.eod, task_validate=None)
    config.gpt_detokenize, config.bert_tokenize = gpt.detokenize, bert.tokenize
    # Any rank but the first draws no progress bar, which would slow the baseline down.
    sys.modules["torch.distributed"].get_rank, times = lambda: 1, []
    for _ in range(rounds):
        start = time.perf_counter()
        _, valid, _, _ = build_partial_db(config, 0, 1, data, 0, 1, {"range": (0, len(data))}, 0, 1)
        times.append(time.perf_counter() - start)
    np.save(output, np.array(valid, np.uint32))
    return min(times)


def items(tokenizers, folder, counts):
    """All items of each split, with every setting taken from the project's config.json."""
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.retro.query import multi_split_gpt_dataset as gpt
    from megatron.core.datasets.retro.query.retro_dataset import get_retro_datasets

    saved = SimpleNamespace(**json.loads(Path(folder, "config.json").read_text()))
    words = saved.retro_gpt_data_path
    config = gpt.MultiSplitGPTDatasetConfig(
        random_seed=saved.retro_gpt_seed,
        sequence_length=saved.retro_gpt_seq_length,
        blend=([os.path.join(folder, "data", name) for name in words[1::2]], list(map(float, words[::2]))),
        split=saved.retro_gpt_split,
        split_preprocessing=saved.retro_gpt_split,
        tokenizer=tokenizers.gpt,
        return_document_ids=False,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    blends = BlendedMegatronDatasetBuilder(gpt.MultiSplitGPTDataset, counts, lambda: True, config).build()
    saved.retro_project_dir, saved.retro_chunk_length = folder, saved.retro_gpt_chunk_length
    saved.retro_verify_neighbor_count, saved.retro_num_neighbors, saved.retro_num_retrieved_chunks = (
        True,
        2,
        2,
    )
    splits = dict(zip(("train", "valid", "test"), zip(blends, counts, strict=True), strict=True))
    return [
        [
            {name: [value.dtype.name, value.tolist()] for name, value in dataset[at].items()}
            for at in range(len(dataset))
        ]
        for dataset in get_retro_datasets(saved, splits, saved.retro_gpt_seq_length, tokenizers.gpt.eod)
    ]


def _main(scratch, gpt_folder, bert_folder, jobs):
    import torch
    from megatron.core.datasets.megatron_tokenizer import MegatronLegacyTokenizer
    from tokenizers import Tokenizer

    gpt, bert = (Tokenizer.from_file(f"{folder}/tokenizer.json") for folder in (gpt_folder, bert_folder))

    class GPT(MegatronLegacyTokenizer):
        tokenize = vocab = inv_vocab = None
        vocab_size, eod = gpt.get_vocab_size(), gpt.token_to_id("<|endoftext|>")

        def detokenize(self, ids):
            return gpt.decode(ids, skip_special_tokens=False)

    pieces = SimpleNamespace(tokenize=lambda text: bert.encode(text, add_special_tokens=False).ids)
    tokenizers = SimpleNamespace(gpt=GPT(), bert=pieces)
    torch.distributed.init_process_group("gloo", f"file://{scratch}/group", rank=0, world_size=1)
    answers = {name: globals()[name](tokenizers, **arguments) for name, arguments in jobs.items()}
    Path(scratch, "answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
