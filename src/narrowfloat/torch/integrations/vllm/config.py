"""The quantization config that `--quantization narrowfloat` selects, and the options of vLLM that it refuses."""

from typing import Any

import torch
from torch import nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import QuantizationConfig
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from narrowfloat.architectures.experts import find_stack
from narrowfloat.checkpoints.sources.opening import QUANTIZED_KEYS, TEXT_CONFIGS
from narrowfloat.errors import UnavailableError
from narrowfloat.torch.integrations.vllm import loader
from narrowfloat.torch.integrations.vllm.methods import ExpertsMethod, LinearMethod


class NarrowfloatConfig(QuantizationConfig):
    """Gives every layer our method. Which of them are quantized, and how, is found out while they are loaded."""

    def __init__(self) -> None:
        super().__init__()
        self.has_quantized_experts, self.has_cache_scales = True, True
        loader.install()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        loader.install()  # a worker gets its config pickled

    def get_name(self) -> str:
        return loader.NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "NarrowfloatConfig":
        return cls()

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        """Checks the checkpoint before any worker starts, and hides its dialect from the model's loading code."""
        checkpoint = loader.open_model(model_name, revision)
        quantized = [name for name, entry in checkpoint.entries.items() if entry.scheme]
        self.has_quantized_experts = any(".experts." in name or find_stack(name) for name in quantized)
        self.has_cache_scales = any(loader.is_cache_scale(checkpoint, name) for name in checkpoint)
        has_own_head = "lm_head.weight" in quantized
        for config in filter(None, (hf_config, *(getattr(hf_config, key, None) for key in TEXT_CONFIGS))):
            for key in QUANTIZED_KEYS:
                getattr(config, "__dict__", {}).pop(key, None)
            if has_own_head and getattr(config, "tie_word_embeddings", False):
                config.tie_word_embeddings = False

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        self._check_options(config := get_current_vllm_config())
        if isinstance(layer, LinearBase | VocabParallelEmbedding):
            return LinearMethod()
        if isinstance(layer, RoutedExperts) and self.has_quantized_experts:
            return ExpertsMethod(layer.moe_config)
        is_cache_narrow = config.cache_config.cache_dtype.startswith(("fp8", "nvfp4"))
        if isinstance(layer, Attention | MLAAttention) and self.has_cache_scales and is_cache_narrow:
            return BaseKVCacheMethod(self)
        return None

    def _check_options(self, config: Any) -> None:
        parallel, offload, draft = config.parallel_config, config.offload_config, config.speculative_config
        is_moe = config.model_config.is_moe
        given = {
            "--enable-lora": config.lora_config,
            "--enable-expert-parallel": parallel.enable_expert_parallel,
            "--data-parallel-size": is_moe and parallel.data_parallel_size > 1,
            "--prefill-context-parallel-size": is_moe and parallel.prefill_context_parallel_size > 1,
            "--enable-sleep-mode": config.model_config.enable_sleep_mode,
            "--cpu-offload-gb": offload.uva.cpu_offload_gb,
            "--offload-group-size": offload.prefetch.offload_group_size,
            "--load-format": config.load_config.load_format != "auto",
            "--quantization-config": config.model_config.quantization_config,
            "--weight-transfer-config": config.weight_transfer_config,
            "--speculative-config": draft and draft.method not in ("ngram", "ngram_gpu", "suffix"),
            "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        }
        if option := next((option for option, value in given.items() if value), None):
            raise UnavailableError(f"{loader.OPERATION} does not work with {option}", "drop one of the two")
