"""Stands in, with torch, for the GPU kernels of vLLM's quantized layers.

vLLM still parses the config, chooses each layer's method, loads its tensors and processes them. A stand-in decodes what
the method then hands to its kernel, with no code of narrowfloat's.
"""

import contextlib
import importlib
import pkgutil
import sys
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import torch
from vllm import _custom_ops
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe.config import ocp_mx_moe_quant_config
from vllm.model_executor.layers.fused_moe.oracle import fp8, mxfp4, mxfp8, nvfp4
from vllm.model_executor.layers.quantization import compressed_tensors, modelopt, quark  # noqa: F401
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w6a8_mxfp6 as fp6_experts,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp6E2M3Static
from vllm.platforms import PlatformEnum, current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.registry import AttentionBackendEnum


def unpack(data, dtype):
    """Returns the values of codes that are packed from the lowest bit up."""
    bits = np.unpackbits(data.detach().view(torch.uint8).numpy(), axis=-1, bitorder="little")
    codes = np.packbits(bits.reshape(*data.shape[:-1], -1, ml_dtypes.finfo(dtype).bits), axis=-1, bitorder="little")
    return torch.from_numpy(codes[..., 0].view(dtype).astype(np.float32))


def scaled(values, scales, block):
    scales = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    rows, columns = values.shape[-2:]
    assert scales.shape[-2:] == (-(-rows // block[0]), -(-columns // block[1])), "the scales do not fit the blocks"
    return values.float() * scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :columns]


class _Kernel:
    """Multiplies by the decoded `matrix`. Only the subclasses that say so quantize the activations."""

    @classmethod
    def is_supported(cls, compute_capability=None):
        return True, None

    def process_weights_after_loading(self, layer):
        layer.decoded = self.matrix(layer)

    def apply_weights(self, layer, x, bias=None):
        y = self.inputs(layer, x).float() @ layer.decoded.T
        return (y if bias is None else y + bias).to(x.dtype)

    def inputs(self, layer, x):
        return x


class _Fp8(_Kernel, linear.TritonFp8LinearKernel):
    def matrix(self, layer):
        return layer.weight.T.float() * layer.weight_scale.reshape(-1, 1)

    def inputs(self, layer, x):
        values, scales = self.quant_fp8.forward_native(x.flatten(0, -2), getattr(layer, "input_scale", None))
        return (values.float() * scales).reshape(x.shape)


class _Fp8Block(_Kernel, linear.TritonFp8BlockLinearKernel):
    def matrix(self, layer):
        """The Triton kernel asserts that a group of activations is as long as a block of weights."""
        assert self.config.activation_quant_key.scale.group_shape.col == self.weight_group_shape.col
        return scaled(layer.weight, self._get_layer_params(layer).block_scale, self.weight_group_shape)

    def inputs(self, layer, x):
        values, scales = self.quant_fp8.forward_native(x.flatten(0, -2))
        return scaled(values, scales, (1, self.weight_group_shape.col)).reshape(x.shape)


class _Fp8WeightOnly(_Kernel, linear.MarlinFp8LinearKernel):
    def matrix(self, layer):
        if self.block_quant:
            return scaled(layer.weight, getattr(layer, self._block_scale_name(layer)), layer.weight_block_size)
        return layer.weight.T.float() * layer.weight_scale.reshape(-1, 1)


class _Mxfp8(_Kernel, linear.EmulationMxfp8LinearKernel):
    def matrix(self, layer):
        return scaled(layer.weight, layer.weight_scale, (1, 32))


class _Mxfp6(_Kernel, linear.EmulationMxfp6LinearKernel):
    def __init__(self, config):
        self.config = config

    @classmethod
    def can_implement(cls, config):
        return True, None

    def matrix(self, layer):
        is_e2m3 = self.config.weight_quant_key == kMxfp6E2M3Static
        values = unpack(layer.weight, ml_dtypes.float6_e2m3fn if is_e2m3 else ml_dtypes.float6_e3m2fn)
        return scaled(values, layer.weight_scale, (1, 32))


class _Mxfp4(_Kernel, linear.EmulationMxfp4LinearKernel):
    def __init__(self, config):
        self.config = config

    @classmethod
    def can_implement(cls, config):
        return True, None

    @classmethod
    def _supports_quant_scheme(cls, *keys):
        """Only Humming, which is not installed, could say which FP8 activations it takes."""
        return True

    def matrix(self, layer):
        return scaled(unpack(layer.weight, ml_dtypes.float4_e2m1fn), layer.weight_scale, (1, 32))


class _Nvfp4(_Kernel, linear.EmulationNvFp4LinearKernel):
    def __init__(self, use_a16=False, act_dtype=None):
        self.config = SimpleNamespace(activation_quant_key=None if use_a16 else "nvfp4")

    def matrix(self, layer):
        values = unpack(layer.weight, ml_dtypes.float4_e2m1fn)
        return scaled(values, layer.weight_scale, (1, 16)) * layer.weight_global_scale

    def apply_weights(self, layer, x, bias=None):
        """With quantized activations, this is vLLM's own emulation."""
        kernel = linear.EmulationNvFp4LinearKernel if self.config.activation_quant_key else _Kernel
        return kernel.apply_weights(self, layer, x, bias)


def expert_matrices(layer):
    """Returns the stacks of gate and up projections and of down projections, from the arguments of their kernel."""
    config = layer.quant_method.moe_quant_config or layer.quant_method.get_fused_moe_quant_config(layer)
    for data, own in ((layer.w13_weight, config._w1), (layer.w2_weight, config._w2)):
        if own.dtype == "nvfp4":
            yield scaled(unpack(data, ml_dtypes.float4_e2m1fn), own.scale, (1, 16)) * own.alpha_or_gscale.view(-1, 1, 1)
        elif own.dtype in _PACKED:
            yield scaled(unpack(data, _PACKED[own.dtype]), own.scale, (1, 32))
        elif config.block_shape:
            yield scaled(data, own.scale, config.block_shape)
        else:
            yield data.float() * own.scale.reshape(len(data), -1, 1)


_PACKED = {
    "mxfp4": ml_dtypes.float4_e2m1fn,
    "mxfp6_e2m3": ml_dtypes.float6_e2m3fn,
    "mxfp6_e3m2": ml_dtypes.float6_e3m2fn,
}


def _scaled_fp8_quant(x, scale, **_):
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def _choose(backend):
    """Returns a chooser of experts' kernels that takes a back end whose weights keep the checkpoint's layout."""
    experts = mock.MagicMock(__name__="StandIn", prepare_fp8_weights=None)
    experts.is_monolithic.return_value = False
    experts.prepare_mxfp4_weights = lambda layer, *tensors: tensors[:6]
    return lambda *_, **__: (backend, experts)


def _nvfp4_as_loaded(w13, w13_scale, w13_scale_2, a13_scale, w2, w2_scale, w2_scale_2, a2_scale, **_):
    return w13, w13_scale, w13_scale_2, a13_scale, w2, w2_scale, w2_scale_2, a2_scale


def _humming_config(layer, **_):
    scales = (each.view(torch.uint8) for each in (layer.w13_weight_scale, layer.w2_weight_scale))
    return ocp_mx_moe_quant_config("mxfp6_e2m3", *scales)


def _no_kernel(*_, **__):
    return mock.MagicMock()


_FUNCTIONS = {
    fp6_experts.select_humming_moe_experts: _no_kernel,
    fp6_experts.humming_moe_input_schema: _no_kernel,
    fp6_experts.convert_to_humming_moe_kernel_format: _no_kernel,
    fp6_experts.make_humming_moe_kernel: _no_kernel,
    fp6_experts.get_humming_moe_quant_config: _humming_config,
    _custom_ops.scaled_fp8_quant: _scaled_fp8_quant,
    linear.init_nvfp4_linear_kernel: _Nvfp4,
    fp8.select_fp8_moe_backend: _choose(fp8.Fp8MoeBackend.TRITON),
    mxfp8.select_mxfp8_moe_backend: _choose(fp8.Fp8MoeBackend.TRITON),
    mxfp4.select_mxfp4_moe_backend: _choose(mxfp4.Mxfp4MoeBackend.EMULATION),
    mxfp4.select_deepseek_v4_mxfp4_moe_backend: _choose(mxfp4.Mxfp4MoeBackend.EMULATION),
    nvfp4.select_nvfp4_moe_backend: _choose(nvfp4.NvFp4MoeBackend.MARLIN),
    nvfp4.convert_to_nvfp4_moe_kernel_format: _nvfp4_as_loaded,
    **dict.fromkeys((fp8.make_fp8_moe_kernel, mxfp4.make_mxfp4_moe_kernel, nvfp4.make_nvfp4_moe_kernel), _no_kernel),
}
_KERNELS = {
    "FP8": _Fp8,
    "FP8_BLOCK": _Fp8Block,
    "WFP8A16": _Fp8WeightOnly,
    "MXFP8": _Mxfp8,
    "MXFP6": _Mxfp6,
    "MXFP4": _Mxfp4,
}


@contextlib.contextmanager
def installed():
    """Gives vLLM the stand-ins, and has it report an H100's compute capability."""
    importlib.import_module("vllm.v1.worker.cpu.shm")  # it replaces torch's accelerator calls, once per process
    for package in (compressed_tensors, quark):  # so that no module is imported later and keeps a stand-in
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if "flydsl" not in module.name:  # which needs ROCm
                importlib.import_module(module.name)
    modules = [module for name, module in sys.modules.items() if name.startswith("vllm.")]
    with contextlib.ExitStack() as stack:
        for function, stand_in in _FUNCTIONS.items():
            for module in modules:
                if vars(module).get(function.__name__) is function:
                    stack.enter_context(mock.patch.object(module, function.__name__, stand_in))
        for name, kernel in _KERNELS.items():
            stack.enter_context(
                mock.patch.dict(vars(linear)[f"_POSSIBLE_{name}_KERNELS"], {PlatformEnum.CPU: [kernel]})
            )
        capability = classmethod(lambda cls, device_id=0: DeviceCapability(9, 0))
        stack.enter_context(mock.patch.object(type(current_platform), "get_device_capability", capability))
        attention = classmethod(lambda *_, **__: AttentionBackendEnum.CPU_ATTN.get_path())  # even with an FP8 cache
        stack.enter_context(mock.patch.object(type(current_platform), "get_attn_backend_cls", attention))
        yield
