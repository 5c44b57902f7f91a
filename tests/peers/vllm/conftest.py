"""Runs vLLM's own wheel on a CPU, on loopback and without usage reports. Subprocesses inherit these settings."""

import contextlib
import gc
import os
import sys
from pathlib import Path
from unittest import mock

import pytest

SITE = str(Path(__file__).with_name("site"))
sys.path.append(SITE)
os.environ.update(
    PYTHONPATH=os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), SITE])),
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    VLLM_NO_USAGE_STATS="1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOOPBACK_IP="127.0.0.1",
    VLLM_TARGET_DEVICE="cpu",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    TORCHDYNAMO_DISABLE="1",
)


@pytest.fixture(scope="session", autouse=True)
def _keep_transformers_usable():
    """vLLM would prepare transformers' Llama class for torch.compile, after which only vLLM could use that class."""
    with mock.patch("vllm.model_executor.models.transformers.base.Base._decorate_for_torch_compile"):
        yield


@pytest.fixture(scope="session")
def smollm2():
    """The folder of a small real model."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"]))


@pytest.fixture(scope="session")
def engine_options():
    """The arguments with which an engine starts quickly on the stand-ins."""
    return {
        "dtype": "bfloat16",
        "enforce_eager": True,
        "max_model_len": 256,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 256,
        "kv_cache_memory_bytes": 64 << 20,
        "compilation_config": {"custom_ops": ["none"]},
        "kernel_config": {"enable_jit_warmup": False},
    }


@pytest.fixture(scope="session")
def engine(engine_options):
    """`with engine(folder, **options) as llm` runs a `vllm.LLM` in this process. It samples only at temperature 0."""
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    @contextlib.contextmanager
    def start(folder, **options):
        try:
            llm = LLM(str(folder), **engine_options | options)
            yield llm
            llm.llm_engine.engine_core.shutdown()
        finally:
            cleanup_dist_env_and_memory()
            gc.collect()

    return start
