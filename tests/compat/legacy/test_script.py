import importlib
import json
import subprocess
import sys

import pytest

from indexed.compat.legacy.gpt_dataset import build_train_valid_test_datasets

# What Megatron-LM 23.06, Megatron-DeepSpeed and Yuan-2.0 use from outside each module.
IMPORTED = {
    "blendable_dataset": "BlendableDataset",
    "data_samplers": "MegatronPretrainingSampler RandomSeedDataset build_pretraining_data_loader",
    "gpt_dataset": "build_train_valid_test_datasets",
    "helpers": "build_blending_indices build_blocks_mapping build_mapping build_sample_idx",
    "indexed_dataset": "IndexedDatasetBuilder MMapIndexedDataset MMapIndexedDatasetBuilder "
    "infer_dataset_impl make_builder make_dataset",
}

SCRIPT = """
import json, sys
from torch.utils.data import DataLoader
from megatron.data.data_samplers import MegatronPretrainingSampler
from megatron.data.gpt_dataset import build_train_valid_test_datasets

if __name__ == "__main__":
    train, _, _ = build_train_valid_test_datasets(sys.argv[1:], "mmap", "9,1", [40, 4, 0], 8, 7, True)
    sampler = MegatronPretrainingSampler(len(train), 4, 2, 1, 2)
    loader = DataLoader(train, batch_sampler=sampler, num_workers=1, multiprocessing_context="spawn")
    print(json.dumps([batch["text"].tolist() for batch in loader]))
"""


@pytest.mark.parametrize("module", IMPORTED)
def test_imported_names_exist(module):
    assert set(IMPORTED[module].split()) <= set(
        dir(importlib.import_module(f"indexed.compat.legacy.{module}"))
    )


def test_an_unchanged_script_with_a_spawned_worker(prefixes, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    blend = ["1", prefixes[0], "3", prefixes[1]]
    command = [sys.executable, "-m", "indexed.compat", tmp_path / "train.py", *blend]
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=300).stdout
    train, _, _ = build_train_valid_test_datasets(blend, "mmap", "9,1", [40, 4, 0], 8, 7, True)
    assert json.loads(printed) == [[train[at + n]["text"].tolist() for n in (0, 1)] for at in range(6, 40, 4)]
