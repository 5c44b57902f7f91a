"""Reads the comfyui dialect."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from narrowfloat.architectures import Role
from narrowfloat.checkpoints import layers
from narrowfloat.checkpoints.containers.interface import FLOATS, Tensor, TensorSpec
from narrowfloat.checkpoints.dialects import parts
from narrowfloat.checkpoints.dialects.comfyui import layout
from narrowfloat.checkpoints.dialects.comfyui.layout import padded, tiled_shape
from narrowfloat.checkpoints.dialects.comfyui.spec import CONFIG_KEY, METADATA_KEY, SCHEMES, WEIGHT_ONLY, Settings
from narrowfloat.checkpoints.dialects.interface import (
    Reading,
)
from narrowfloat.checkpoints.entries import Entry, plain_entry
from narrowfloat.checkpoints.sources.opening import Source
from narrowfloat.checkpoints.storage import jsonfile
from narrowfloat.errors import CheckpointError
from narrowfloat.formats.schemes import Scheme
from narrowfloat.formats.spellings import SAFETENSORS_NAMES

_FP8 = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_SETTINGS = {"format", WEIGHT_ONLY, "num_experts", "orig_shape", "orig_dtype", "group_size"}
_PREFIXES = ("", "model.diffusion_model.", "model.model.", "net.", "model.")  # the header may omit the prefix


def recognizes(source: Source) -> bool:
    return METADATA_KEY in source.metadata or any(
        name.endswith((".comfy_quant", "scaled_fp8")) for name in source.tensors
    )


def lacks(source: Source) -> str | None:
    if any(name.endswith(".scale_weight") for name in source.tensors):
        return "the tensor 'scaled_fp8'"
    if any(f"{module}.weight" in source.tensors for module in parts.modules_with(source, ".weight_scale")):
        return f"{METADATA_KEY!r} in its header or a 'comfy_quant' tensor for each layer"
    return None


def read(source: Source) -> Reading:
    markers = [name for name in source.tensors if name.endswith((".comfy_quant", "scaled_fp8"))]
    is_marked = bool(markers) or METADATA_KEY in source.metadata
    described = _marked_settings(source) if is_marked else _infer_settings(source)
    old_markers = {name.removesuffix("scaled_fp8"): name for name in markers if name.endswith("scaled_fp8")}
    names = dict.fromkeys(described, ("weight_scale", "input_scale"))
    for module in parts.modules_with(source, ".scale_weight"):
        marker = next((name for prefix, name in old_markers.items() if module.startswith(prefix)), None)
        if module not in described and (marker or not is_marked):
            is_weight_only = marker and source.tensors[marker].spec.size == 2
            described[module] = {"format": _fp8_format(source, module), WEIGHT_ONLY: is_weight_only}
            names[module] = "scale_weight", "scale_input"

    weights = {f"{module}.weight": parts.stored(source, f"{module}.weight", module).spec for module in described}
    entries, maybe_padded = {}, {}
    for layer in layers.classify(weights, source.config or {}):
        module, settings = layer.module, described[layer.module]
        scale, input_scale = (f"{module}.{name}" for name in names[module])
        entry = _weight(source, module, settings, scale)
        if not settings.get(WEIGHT_ONLY) and layer.role is not Role.EMBEDDING:
            entry = replace(entry, activations=SCHEMES[settings["format"]])
        entries[layer.name] = entry
        if input_scale in source.tensors:
            entries[f"{module}.input_scale"] = parts.scale_entry(source, input_scale)
        if SCHEMES[settings["format"]].block[1] and "orig_shape" not in settings:
            maybe_padded[layer.name] = source.tensors[layer.name], entry
    for name, tensor in source.tensors.items():  # ComfyUI loads FP8 without a scale as it is
        if name.endswith(".weight") and name not in entries and tensor.spec.dtype in _FP8:
            entries[name] = plain_entry(name, tensor)
    caveats = partial(_caveats, maybe_padded)
    text = None if source.config else source.metadata.get(CONFIG_KEY)
    config = text and jsonfile.parse_object(text.encode(errors="surrogatepass"), f"{source.path}: {CONFIG_KEY}")
    return Reading(entries, markers, config=config or None, caveats=caveats, warnings=caveats)


def _marked_settings(source: Source) -> dict[str, Settings]:
    """Returns each marked module's settings, from its `comfy_quant` tensor or from the header."""
    found, parsed = {}, dict[bytes, Settings]()  # most layers have the same text
    for module in parts.modules_with(source, ".comfy_quant"):
        if (text := source.tensors[f"{module}.comfy_quant"].data.tobytes()) not in parsed:
            parsed[text] = jsonfile.parse_object(text, f"{source.path}: '{module}.comfy_quant'")
        found[module] = parsed[text]
    if (header := source.metadata.get(METADATA_KEY)) is None:
        return found
    what = f"{source.path}: {METADATA_KEY}"
    content = jsonfile.parse_object(header.encode(errors="surrogatepass"), what)
    if str(version := content.get("format_version", "1")).partition(".")[0] != "1":
        raise CheckpointError(f"{what} has the format_version {version!r}, and this release reads 1", "upgrade it")
    listed = content["layers"]
    prefix = next((each for each in _PREFIXES if all(f"{each}{name}.weight" in source.tensors for name in listed)), "")
    for name, declared in listed.items():
        settings = {"format": declared} if isinstance(declared, str) else declared
        own = found.get(prefix + name, settings)
        if own.get("format") != settings.get("format"):
            raise CheckpointError(
                f"{what} says that {name!r} is {settings.get('format')}, but its comfy_quant says {own.get('format')}",
                "remove the one that is wrong",
            )
        found[prefix + name] = own | settings
    return found


def _infer_settings(source: Source) -> dict[str, Settings]:
    """Infers the formats in a file without markers. No two formats have the same tensors."""
    found = {}
    for module in parts.modules_with(source, ".weight_scale"):
        if f"{module}.weight_scale_2" in source.tensors:
            found[module] = {"format": "nvfp4"}
        elif source.tensors[f"{module}.weight_scale"].spec.dtype in ("U8", "F8_E8M0"):
            found[module] = {"format": "mxfp8"}
        else:
            found[module] = {"format": _fp8_format(source, module)}
    return found


def _fp8_format(source: Source, module: str) -> str:
    if (dtype := parts.stored(source, f"{module}.weight", module).spec.dtype) not in _FP8:
        raise CheckpointError(
            f"{source.path}: '{module}.weight' is scaled like FP8, but is {dtype}", "start from the original model"
        )
    return _FP8[dtype]


def _weight(source: Source, module: str, settings: Settings, scale: str) -> Entry:
    name, what = f"{module}.weight", f"{source.path}: {module!r}"
    if (scheme := SCHEMES.get(settings.get("format", ""))) is None:
        raise CheckpointError(
            f"{what} has the format {settings.get('format')!r}, and only {', '.join(SCHEMES)} are understood",
            "start from the original model",
        )
    for key, value in settings.items():
        if value and (key not in _SETTINGS or (key == "group_size" and value != scheme.block[1])):
            raise CheckpointError(
                f"{what} has {key}={value!r}, which is not understood", "start from the original model"
            )
    if f"{module}.pre_quant_scale" in source.tensors:
        raise CheckpointError(
            f"{what} has a pre_quant_scale, which is not applied here", "start from the original model"
        )
    spec = source.tensors[name].spec
    if spec.dtype != _stored_dtype(scheme):  # ComfyUI would convert the values, and not view the bytes
        raise CheckpointError(f"{source.path}: {name!r} is {spec.dtype}, but is marked as {settings['format']}")
    if scheme.block[1] is None:
        if (dtype := parts.scale_dtype(source, scale, name)).is_narrow:
            raise CheckpointError(f"{source.path}: the scale {scale!r} is {dtype}, not F32, BF16 or F16")
        return parts.weight_entry(source, replace(scheme, scale=dtype), name, scale)
    return _padded_weight(source, module, scheme, settings)


def _padded_weight(source: Source, module: str, scheme: Scheme, settings: Settings) -> Entry:
    name, scale = f"{module}.weight", f"{module}.weight_scale"
    elements, scales = source.tensors[name], parts.stored(source, scale, name)
    *leading, width = elements.spec.shape or (0,)
    stored = (*leading, width * 8 // scheme.element.bits)
    if len(stored) < 2 or 0 in stored or stored[-1] % (scheme.block[1] or 1):
        raise CheckpointError(f"{source.path}: {name!r} has the shape {elements.spec.shape}, and is no {scheme} matrix")
    tiled = tiled_shape(scheme, stored)
    if scales.spec.shape != tiled or FLOATS.get(scales.spec.dtype, scales.spec.dtype) not in (scheme.scale, "U8"):
        raise CheckpointError(
            f"{source.path}: {scale!r} is {scales.spec.dtype} {scales.spec.shape}, but ComfyUI's {scheme} of shape "
            f"{stored} has swizzled {scheme.scale} scales of shape {tiled}",
            "this may be another dialect",
        )
    # Given the shape of its unswizzled scales, it can be validated like any other weight.
    in_order = replace(scales, spec=TensorSpec("U8", scheme.scales_shape(stored)))
    tensor_scale = f"{scale}_2" if scheme.tensor_scaled else None
    tensors = {name: elements, scale: in_order}
    if tensor_scale:
        tensors[tensor_scale] = parts.stored(source, tensor_scale, name)
    entry = parts.weight_entry(replace(source, tensors=tensors), scheme, name, scale, tensor_scale)
    shape = _true_shape(source, module, scheme, stored, settings)
    nbytes = entry.nbytes - in_order.spec.nbytes + scales.spec.nbytes
    return replace(
        entry,
        shape=shape,
        nbytes=nbytes,
        read=partial(layout.read, scheme, elements, scales, entry.factor, shape),
    )


def _true_shape(
    source: Source, module: str, scheme: Scheme, stored: tuple[int, ...], settings: Settings
) -> tuple[int, ...]:
    """Returns the unpadded shape, if `orig_shape` or a bias shows it. ComfyUI takes it from the model's code."""
    if (declared := settings.get("orig_shape")) is not None:
        shape = tuple(declared)
        is_shape = len(shape) == len(stored) and all(type(length) is int for length in shape)
        if not is_shape or stored not in (shape, padded(scheme, shape)):
            raise CheckpointError(f"{source.path}: {module!r} has the orig_shape {declared}, but is stored as {stored}")
        return shape
    bias = source.tensors.get(f"{module}.bias")
    shape = (*bias.spec.shape, stored[-1]) if bias and len(bias.spec.shape) == len(stored) - 1 else stored
    return shape if padded(scheme, shape) == stored else stored


def _caveats(maybe_padded: Mapping[str, tuple[Tensor, Entry]]) -> Iterator[str]:
    def ends_in_zeros(tensor: Tensor, entry: Entry) -> bool:
        data = tensor.data.reshape(tensor.spec.shape)[..., : entry.shape[-2], :]
        last_column = data[..., :64, -1] & (0x0F if tensor.spec.dtype == "U8" else 0xFF)
        return not (data[..., -1:, :].any() and last_column.any())

    if found := [name for name, (tensor, entry) in maybe_padded.items() if ends_in_zeros(tensor, entry)]:
        yield (
            f"{len(found)} of the weights, such as {found[0]!r}, end in rows or columns of zeros, which were kept. "
            "They may be ComfyUI's padding: its files do not record a weight's true shape."
        )


def _stored_dtype(scheme: Scheme) -> str:
    return SAFETENSORS_NAMES[scheme.element] if scheme.element.bits == 8 else "U8"
