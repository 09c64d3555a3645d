"""The settings of megatron-core's GPT datasets."""

from dataclasses import dataclass, field
from typing import Any

from indexed.compat.core.blended_megatron_dataset_config import BlendedMegatronDatasetConfig
from indexed.compat.core.indexed_dataset import DType
from indexed.errors import OptionError


@dataclass
class GPTDatasetConfig(BlendedMegatronDatasetConfig):
    """The parallel sizes and the `sft_` and `varlen_` fields are read by Megatron-LM's own classes."""

    reset_position_ids: bool | None = None
    reset_attention_mask: bool | None = None
    eod_mask_loss: bool | None = None
    create_attention_mask: bool = True
    drop_last_partial_validation_sequence: bool = True
    add_extra_token_to_sequence: bool = True
    object_storage_cache_path: str | None = None
    data_parallel_size: int = 1
    sequence_parallel_size: int = 0
    hybrid_context_parallel: bool = False
    sequences_per_dataset: dict[str, Any] | None = None
    token_dtype_code: int | None = field(init=False, default=None)
    context_parallel_size: int | None = None
    inter_document_masking: bool = False
    sft_mock_dataset_config_json: str | None = None
    varlen_mock_dataset_config_json: str | None = None
    varlen_sbhd_validation: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("tokenizer", "reset_position_ids", "reset_attention_mask", "eod_mask_loss"):
            if getattr(self, name) is None:
                raise OptionError(f"{type(self).__name__} has no default for {name}: give it a value")
        if self.varlen_sbhd_validation and self.hybrid_context_parallel:
            raise OptionError("varlen_sbhd_validation does not pack, so leave out hybrid_context_parallel")
        if (size := self.tokenizer.vocab_size) is not None:
            self.token_dtype_code = (DType.uint16 if size <= 2**16 else DType.int32).value
