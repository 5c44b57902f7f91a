"""`add_lora`: adds PEFT's LoRA adapters on top of packed weights."""

import copy
import glob
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from narrowfloat.architectures.roles import Role, role_by_name
from narrowfloat.checkpoints.sources import hub_names
from narrowfloat.errors import CheckpointError, InvalidTypeError, InvalidValueError, first_line, require
from narrowfloat.torch.integrations.peft import internals
from narrowfloat.torch.nn.experts import Experts
from narrowfloat.torch.nn.modules import Linear, is_conv1d
from narrowfloat.torch.nn.packed_weight import PackedWeight
from narrowfloat.torch_internals import child_modules

_CONFIG_FILE, _WEIGHT_FILES = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")


def add_lora(model: nn.Module, adapter: Any = None, **options: Any) -> Any:
    """Freezes `model`, adds trainable LoRA adapters to it, and returns the `peft.PeftModel` that wraps it.

    If anything is refused, the model is unchanged.

    Args:
        model: a torch module, packed or not, that has no adapter yet.
        adapter: a `peft.LoraConfig`, or the folder or hub id of a saved adapter. A model in that folder is ignored.
        **options: the keywords of `peft.LoraConfig`, in place of `adapter`. By default, and with "all-linear", the
            targets are all linear layers except output heads, routers and experts.
    """
    peft = require("peft", "add_lora", extra="lora")
    from narrowfloat.torch.integrations.peft import layer

    if any(hasattr(module, "peft_config") for module in model.modules()):
        raise InvalidValueError("add_lora: the model already has an adapter", "call merge_lora, or its unload(), first")
    if adapter is not None and options:
        raise InvalidValueError("add_lora: the adapter has its own settings", f"leave out {', '.join(options)}")
    folder = _find_folder(adapter) if isinstance(adapter, str | os.PathLike) else None
    config = peft.LoraConfig(**options) if adapter is None else _copy_config(peft, folder or adapter)
    layer.check_config(config)
    if config.target_modules in (None, "all-linear"):
        config.target_modules = _linear_layers(model)
    if any(getattr(module, "is_conv1d", False) for module in model.modules()):
        config.fan_in_fan_out = True  # as PEFT records for Conv1D
    internals.register_layers(config, layer.WRAPPERS)

    with _undone_on_failure(model):
        with _as_peft_expects(model):
            peft_model = peft.get_peft_model(model, config)
        layer.check_config(config)  # PEFT turns targets that name experts into target_parameters
        _check_attached(peft, model)
        if folder:
            _load(peft, peft_model, folder)
    if any(isinstance(module, Experts) for module in model.modules()):
        # In the dequantized model, PEFT would take a short name such as gate_proj to mean the experts too.
        config.target_modules = set(peft_model.targeted_module_names)
    if any(isinstance(module, layer.PackedLora) for module in model.modules()):
        internals.set_merge_check(
            peft_model, layer.refuse_merge
        )  # otherwise PEFT would merge the unpacked layers first
    return peft_model.train(model.training)


def _find_folder(adapter: str | os.PathLike[str]) -> Path:
    folder = Path(os.path.expanduser(adapter))  # noqa: PTH111  (Path's own raises for ~name if there is no such user)
    is_remote = isinstance(adapter, str) and "/" in adapter and not os.path.exists(folder)  # noqa: PTH110
    if is_remote and (name := hub_names.parse(str(adapter))):
        folder = _download(name)
    if not (folder / _CONFIG_FILE).is_file() or not any((folder / name).is_file() for name in _WEIGHT_FILES):
        raise CheckpointError(
            f"add_lora: {adapter} lacks {_CONFIG_FILE} or {_WEIGHT_FILES[0]}",
            "pass the folder that save_pretrained wrote",
        )
    return folder


def _download(name: hub_names.HubName) -> Path:
    """Fetches only the adapter's config and safetensors file, both from one commit."""
    import huggingface_hub

    files = [glob.escape(posixpath.join(name.path, file)) for file in (_CONFIG_FILE, _WEIGHT_FILES[0])]
    try:
        return Path(
            huggingface_hub.snapshot_download(name.repo, revision=name.revision, allow_patterns=files), name.path
        )
    except Exception as error:  # the client raises its HTTP library's errors too
        reason = first_line(error)
        raise CheckpointError(
            f"add_lora: {name} is not a folder, and could not be fetched from the hub ({reason})",
            f"pass the folder that holds {_CONFIG_FILE}",
        ) from error


def _copy_config(peft: Any, adapter: Any) -> Any:
    """Returns a copy of the given or saved config, because PEFT mutates it."""
    if isinstance(adapter, Path):
        adapter = peft.PeftConfig.from_pretrained(str(adapter))
        adapter.inference_mode = False
    if type(adapter) is not peft.LoraConfig:
        raise InvalidTypeError(f"add_lora: the adapter is a {type(adapter).__name__}", "pass a LoraConfig or a folder")
    return copy.deepcopy(adapter)


def _linear_layers(model: nn.Module) -> set[str]:
    heads = [getattr(model, "get_output_embeddings", lambda: None)()]
    linear = (
        name
        for name, module in model.named_modules()
        if (isinstance(module, Linear | nn.Linear) or is_conv1d(module)) and module not in heads
        if not isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear)  # attention never calls it
    )
    if not (names := {name for name in linear if name and role_by_name(name) not in (Role.HEAD, Role.ROUTER)}):
        raise InvalidValueError(
            "add_lora: the model has no linear layers except heads and routers", "pass target_modules"
        )
    return names


class _DisguisedLinear(Linear, nn.Linear):
    """A packed `Linear` that passes PEFT's `isinstance` checks."""


@contextmanager
def _as_peft_expects(model: nn.Module) -> Iterator[None]:
    """Temporarily makes packed layers instances of `nn.Linear`, and gives the model a parameter if it has none.

    In a mixture of experts, PEFT drops any target with a name like gate_proj that is not an `nn.Linear`. It also asks
    the first parameter for the device.
    """
    packed = [module for module in model.modules() if type(module) is Linear]
    for module in packed:
        module.__class__ = _DisguisedLinear
    if needs_parameter := packed and next(model.parameters(), None) is None:
        model._placeholder = nn.Parameter(torch.empty(0, device=packed[0].weight.device))
    try:
        yield
    finally:
        if needs_parameter:
            del model._placeholder
        for module in model.modules():
            if type(module) is _DisguisedLinear:
                module.__class__ = Linear


@contextmanager
def _undone_on_failure(model: nn.Module) -> Iterator[None]:
    children = {module: dict(child_modules(module)) for module in model.modules()}
    trainable = {parameter: parameter.requires_grad for parameter in model.parameters()}
    try:
        yield
    except BaseException:
        for module, before in children.items():
            child_modules(module).update(before)
        for parameter, flag in trainable.items():
            parameter.requires_grad_(flag)
        vars(model).pop("peft_config", None)
        raise


def _check_attached(peft: Any, model: nn.Module) -> None:
    """Refuses what PEFT accepts but would not train, or would save in a form that it cannot load elsewhere."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    for name, module in model.named_modules():
        is_copied = isinstance(module, peft.utils.ModulesToSaveWrapper)
        if is_copied and any(isinstance(each, PackedWeight) for each in module.modules()):
            raise InvalidValueError(
                f"add_lora: {name} is in modules_to_save, but a packed weight cannot be trained",
                "exclude it from quantizing",
            )
        if module is head and isinstance(getattr(module, "base_layer", None), Linear):
            raise InvalidValueError(
                f"add_lora: {name} is a packed output head, whose weight PEFT would save in the adapter",
                "leave it out of target_modules, or exclude it from quantizing",
            )


def _load(peft: Any, peft_model: Any, folder: Path) -> None:
    from safetensors import SafetensorError

    # An adapter may also hold the model's own biases and embeddings, which PEFT overwrites before it finds a mismatch.
    overwritten = {}
    try:
        saved = {name.replace(".base_layer", "") for name in peft.load_peft_weights(str(folder), device="cpu")}
        for name, parameter in peft_model.named_parameters():
            if name.replace(".base_layer", "") in saved:
                overwritten[parameter] = parameter.detach().to("cpu", copy=True)
        peft_model.load_adapter(str(folder), "default", is_trainable=True, strict_adapter_check="error")
    except (RuntimeError, SafetensorError) as error:
        for parameter, values in overwritten.items():
            parameter.detach().copy_(values)
        reason = " ".join(str(error).split())[:300]
        raise CheckpointError(
            f"add_lora: {folder} does not fit this model ({reason})", "pass an adapter that was made for it"
        ) from error
