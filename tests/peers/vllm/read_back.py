"""Loads a checkpoint with vLLM's own config, models and loader, without an engine, and reads its weights back."""

import contextlib
import sys
import tempfile
from typing import NamedTuple
from unittest import mock

import gpu_stand_ins
import torch
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader import get_model_loader
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype


class Loaded(NamedTuple):
    """By vLLM's names: every parameter, with the quantized ones decoded, and the static scales as multipliers."""

    weights: dict
    quantized: set
    input_scales: dict
    cache_scales: list


@contextlib.contextmanager
def one_rank():
    load_general_plugins()
    sys.modules.setdefault("torchvision.transforms.v2", mock.MagicMock())  # Qwen3.5 imports it, for images
    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel()
        try:
            # vLLM would import each model class in a new process, which takes longer than all of a class's tests.
            with mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda function: function()):
                yield
        finally:
            distributed.cleanup_dist_env_and_memory()


@contextlib.contextmanager
def _empty_tensors_of_nan():
    """vLLM does not notice a missing tensor, so this makes one show."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@torch.no_grad()
def load(folder, **options):
    options |= {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 32, "language_model_only": True}
    config = EngineArgs(str(folder), use_tqdm_on_load=False, **options).create_engine_config()
    loader = get_model_loader(config.load_config)
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        with _empty_tensors_of_nan():
            model = loader.create_model(config, config.model_config)
        loader.load_weights(model, config.model_config)
        loaded = Loaded({}, set(), {}, [])
        for name, module in model.named_modules():
            _read(name, module, loaded)
    return loaded


def _read(name, module, loaded):
    method = getattr(module, "quant_method", None)
    parameters = dict(module.named_parameters(recurse=False))
    if isinstance(module, Attention):
        if method and module.kv_cache_dtype.startswith("fp8"):
            method.process_weights_after_loading(module)
            loaded.cache_scales.extend([module._k_scale.item(), module._v_scale.item()])
        return
    if method and not type(method).__name__.startswith("Unquantized"):
        method.process_weights_after_loading(module)
        if isinstance(module, RoutedExperts):
            decoded = dict(zip(("w13_weight", "w2_weight"), gpu_stand_ins.expert_matrices(module), strict=True))
        else:
            decoded = {"weight": module.decoded}
        loaded.quantized.update(f"{name}.{key}" for key in decoded)
        parameters = decoded | {key: each for key, each in parameters.items() if key.endswith("bias")}
        for key in ("input_scale", "input_global_scale", "w13_input_scale", "w2_input_scale"):
            if (scale := getattr(module, key, None)) is not None:
                loaded.input_scales[f"{name}.{key}"] = scale
    loaded.weights.update({f"{name}.{key}": each.float() for key, each in parameters.items()})
