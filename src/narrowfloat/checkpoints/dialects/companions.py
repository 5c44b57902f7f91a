"""Works out how a weight is stored from the tensors beside it, because published models mix conventions.

The fp8 dialect reads every weight in this way, and the others those that their config does not describe.
"""

import math
import re
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from narrowfloat.architectures.experts import transposed_by_shape
from narrowfloat.architectures.roles import is_experts_parameter
from narrowfloat.arrays.array import Array, swap_last
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints import stacks
from narrowfloat.checkpoints.containers.interface import FLOATS, Tensor, TensorSpec
from narrowfloat.checkpoints.dialects import parts
from narrowfloat.checkpoints.entries import Entry
from narrowfloat.checkpoints.global_scales import ScaleConvention
from narrowfloat.checkpoints.sources.opening import AS_STORED, Source
from narrowfloat.errors import CheckpointError
from narrowfloat.formats import dtypes, schemes
from narrowfloat.formats.dtypes import DType
from narrowfloat.formats.schemes import Block, Scheme

WHOLE: Block = (None, None)
ROWS: Block = (1, None)
_FP8, _PACKED = ("F8_E4M3", "F8_E5M2"), ("I8", "U8", "F4")
_SCALES = ("weight_scale_inv", "scale", "qscale_weight", "weight_scale")  # DeepSeek-V3, V4, Mistral, most others
_STACK_SCALES = ("_scale_inv", "_weight_scale", "_scale", ".scale")
_INPUT_SCALES: dict[str, ScaleConvention] = {
    **dict.fromkeys((".activation_scale", ".qscale_act", ".input_scale", ".input_scale_2"), "multiplier"),
    **dict.fromkeys(("_activation_scale", "_input_scale"), "multiplier"),
    ".input_global_scale": "divisor",
    ".input_amax": "amax",
}
_RECORD = re.compile(r"(.+)\.(input_scale_ub|original_shape|(input|weight)_quantizer\._(amax|scale|double_scale))")
_RECORD_ENDINGS = ("_ub", "_shape", "._amax", "._scale", "._double_scale")  # these are quicker to test
_SHARD = re.compile(r"(.+)\.shard_\d+(?=\.weight(_packed)?$)")
_E8M0 = dtypes.float8_e8m0fnu


def with_shared_scales(source: Source) -> tuple[Source, dict[str, str]]:
    """Gives each shard of a table the table's one scale. Also returns the stored name for each name that this adds."""
    added = {}
    for match in filter(None, (_SHARD.match(name) for name in source.tensors if ".shard_" in name)):
        for last in (*_SCALES, "weight_scale_2", "weight_global_scale"):
            shared, own = f"{match[1]}.{last}", f"{match[0]}.{last}"
            if shared in source.tensors and source.tensors[shared].spec.size == 1:
                if own in source.tensors:
                    raise CheckpointError(f"{source.path}: {match[0]!r} has both {own!r} and {shared!r}", "remove one")
                added[own] = shared
    tensors = source.tensors | {own: source.tensors[shared] for own, shared in added.items()}
    for shared in set(added.values()):
        del tensors[shared]
    return replace(source, tensors=tensors), added


def records(source: Source, entries: Mapping[str, Entry]) -> list[str]:
    """Returns the tensors in which a quantizer left its own state beside a weight. Loaders ignore them."""
    matches = filter(None, (_RECORD.fullmatch(name) for name in source.tensors if name.endswith(_RECORD_ENDINGS)))
    return [match[0] for match in matches if f"{match[1]}.weight" in entries or match[1] in entries]


def weights(source: Source, taken: Container[str] = ()) -> dict[str, str]:
    """Maps the stored name of each weight's elements to that of its scales, except for the tensors in `taken`."""
    found: dict[str, str] = {}
    for name in source.tensors:
        elements = _elements(source, name) if "scale" in name and name not in taken else None
        if elements and elements not in taken and found.setdefault(elements, name) != name:
            raise CheckpointError(
                f"{source.path}: {elements!r} has both {found[elements]!r} and {name!r}", "remove one"
            )
    return found


def remaining(source: Source, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Returns the entries for the weights that are not among `entries`, and for their input scales."""
    taken, found = {part for entry in entries.values() for part in entry.parts}, dict[str, Entry]()
    for elements, scales in weights(source, taken).items():
        found |= read(source, elements, scales, declared_block(source))
    return found


def overrule(source: Source, module: str, scheme: Scheme | None) -> bool:
    """Whether a module's tensors cannot be the `scheme` that the config gives it, and clearly are something else."""
    scales = f"{module}.weight_scale"
    if scales not in source.tensors or (elements := _elements(source, scales)) not in source.tensors:
        return False
    data, count = source.tensors[elements].spec, source.tensors[scales].spec.size
    if scheme and data.shape and (data.dtype in _FP8) == (scheme.element.bits == 8):
        shape = (*data.shape[:-1], data.shape[-1] * 8 // scheme.element.bits)
        if len(shape) != 2 or count == math.prod(scheme.scales_shape(shape)):
            return False
    try:
        return bool(read(source, elements, scales, declared_block(source)))
    except CheckpointError:
        return False


def read(source: Source, elements: str, scales: str, block: Block | None) -> dict[str, Entry]:
    """Returns the entries for a weight and any input scale. `block` is the config's FP8 block size, if it has one."""
    module = elements.removesuffix("_packed").removesuffix(".weight")
    stored = parts.stored(source, elements, scales).spec
    if stored.dtype not in (*_FP8, *_PACKED) or len(stored.shape) < 2:
        raise CheckpointError(
            f"{source.path}: {elements!r} has scales, but is {stored.dtype} and not F8_E4M3", AS_STORED
        )
    entry = (_fp8 if stored.dtype in _FP8 else _fp4)(source, module, elements, scales, block)
    entries = {}
    if suffix := next((each for each in _INPUT_SCALES if module + each in source.tensors), None):
        entries[f"{module}.input_scale"] = parts.scale_entry(source, module + suffix, _INPUT_SCALES[suffix])
        entry = replace(entry, activations=schemes.nvfp4 if entry.scheme == schemes.nvfp4 else schemes.fp8_tensor)
    return {f"{module}.weight" if module != elements or is_experts_parameter(module) else module: entry, **entries}


def is_transposed(source: Source, name: str) -> bool:
    """Whether an FP8 stack of experts is stored (experts, in, out)."""
    if not is_experts_parameter(name):
        return False
    if (found := is_transposed_pair(source, name)) is not None:
        return found
    if _is_always_transposed(source, name):
        return True
    shape, hidden = source.tensors[name].spec.shape[-2:], _text_config(source).get("hidden_size")
    usual, other = shape[::-1] if name.endswith("up_proj") else shape
    if hidden is not None and (usual == hidden) == (other == hidden):
        raise CheckpointError(
            f"{source.path}: {name!r} may be stored (experts, in, out), and its shape does not tell", AS_STORED
        )
    return hidden is not None and other == hidden


def is_transposed_pair(source: Source, name: str) -> bool | None:
    """The same, judging only by the shapes of the block's two stacks. It is None if they do not fit each other."""
    pair = (f"{name.rpartition('.')[0]}.{last}_proj" for last in ("gate_up", "down"))
    return transposed_by_shape({each: source.tensors[each].spec.shape for each in pair if each in source.tensors}).get(
        name
    )


@cache
def scheme_of(element: DType, block: Block, scale: DType) -> Scheme:
    return Scheme(element=element, block=block, scale=scale)


def _elements(source: Source, name: str) -> str | None:
    """Returns the name of the elements that a tensor scales, if it is a weight's scales."""

    def holds_codes(each: str) -> bool:
        return each in source.tensors and source.tensors[each].spec.dtype in (*_FP8, *_PACKED)

    for suffix in _STACK_SCALES:
        if name.endswith(suffix) and not (stack := name.removesuffix(suffix)).endswith(".weight"):
            is_named = suffix == "_scale_inv" and is_experts_parameter(stack)
            if is_named or (holds_codes(stack) and len(source.tensors[stack].spec.shape) == 3):
                return stack
    module, _, last = name.rpartition(".")
    if last not in _SCALES or (last == "scale" and not holds_codes(f"{module}.weight")):
        return None
    return f"{module}.weight_packed" if f"{module}.weight_packed" in source.tensors else f"{module}.weight"


def _is_always_transposed(source: Source, name: str) -> bool:
    return is_experts_parameter(name) and (
        f"{name}_bias" in source.tensors or stacks.is_always_transposed(source.config)
    )


def _text_config(source: Source) -> Mapping[str, Any]:
    config = source.config or {}
    return config.get("text_config") or config


def declared_block(source: Source) -> Block | None:
    """Returns the config's FP8 block size, if it has only one. A single number stands for a square."""
    config = parts.quantization_config(source)
    groups = [each.get("weights") for each in (config.get("config_groups") or {}).values() if isinstance(each, dict)]
    sizes = {tuple(own) for each in groups if each and isinstance(own := each.get("block_structure"), list)}
    size: Any = config.get("weight_block_size") or (sizes.pop() if len(sizes) == 1 else None)
    return replace(schemes.fp8_block, block=(size, size) if type(size) is int else size).block if size else None


def _fp4(source: Source, module: str, elements: str, scales: str, block: Block | None) -> Entry:
    scale = parts.scale_dtype(source, scales, elements)
    if _is_always_transposed(source, elements):
        raise CheckpointError(f"{source.path}: {elements!r} may be stored (experts, in, out)", AS_STORED)
    if scale == dtypes.float8_e4m3fn:
        if (divisor := f"{module}.weight_global_scale") in source.tensors:
            return parts.weight_entry(source, schemes.nvfp4, elements, scales, divisor, convention="divisor")
        return parts.weight_entry(
            source, schemes.nvfp4, elements, scales, scales + ("2" if scales.endswith(".scale") else "_2")
        )
    is_fp8_model = block is not None and "config_groups" not in parts.quantization_config(source)
    if scale != _E8M0 and (not is_fp8_model or scale.is_narrow):  # integers have float scales too
        raise CheckpointError(
            f"{source.path}: {elements!r} is {source.tensors[elements].spec.dtype} with {scale} scales, so it may "
            "hold integers",
            "start from the original model",
        )
    return parts.weight_entry(source, scheme_of(dtypes.float4_e2m1fn, schemes.mxfp4.block, scale), elements, scales)


def _fp8(source: Source, module: str, elements: str, scales: str, block: Block | None) -> Entry:
    data, stored, scale = source.tensors[elements], source.tensors[scales], parts.scale_dtype(source, scales, elements)
    if scale.is_narrow and scale != _E8M0:
        raise CheckpointError(f"{source.path}: the scales {scales!r} are {scale}, which fp8 does not have", AS_STORED)
    shape, grid, transposed = data.spec.shape, stored.spec.shape, is_transposed(source, elements)
    if len(grid) == len(shape) + 2 and grid[-3] == grid[-1] == 1:  # ModelOpt's (rows, 1, columns, 1)
        grid = (*grid[:-3], grid[-2])
    # fbgemm has a scale for each output, in a row for one stack and in a column for the other.
    swaps_scales = transposed and len(grid) == 3 and not (block == ROWS and grid[-1] == 1)
    shape, grid = swap_last(shape) if transposed else shape, swap_last(grid) if swaps_scales else grid

    found, n_shards = _block(source, module, shape, grid, scale, block)
    rows = None
    if n_shards > 1:  # Shorter blocks, which divide a shard, hold the same values.
        height, across = shape[-2] // n_shards, found[0] or 1
        found = math.gcd(height, across), found[1]
        rows = height, across
        grid = (*grid[:-2], shape[-2] // (found[0] or 1), grid[-1])
    scheme = scheme_of(FLOATS[data.spec.dtype], found, scale)
    if not (transposed or rows):
        return parts.weight_entry(source, scheme, elements, scales)
    as_read = {elements: _reshaped(data, shape), scales: _reshaped(stored, grid)}
    entry = parts.weight_entry(replace(source, tensors=as_read), scheme, elements, scales)
    arrange = partial(_arrange_scales, stored, scheme, shape, swaps_scales, rows)
    read = partial(_read_rearranged, scheme, data, transposed, arrange)
    return replace(entry, read=read, nbytes=data.spec.nbytes + stored.spec.nbytes)


def _block(
    source: Source, module: str, shape: tuple[int, ...], grid: tuple[int, ...], scale: DType, declared: Block | None
) -> tuple[Block, int]:
    """Returns the block size that gives scales of the shape `grid`, and the number of shards in which it restarts."""
    *leading, height, width = shape
    if math.prod(grid) == 1 or grid == tuple(leading):
        grid = (*leading, 1, 1)
    elif grid == shape[:-1]:
        grid = (*grid, 1)

    def fits(block: Block, n_shards: int = 1) -> bool:
        n_rows = n_shards * -(-(height // n_shards) // (block[0] or height or 1))
        return height % n_shards == 0 and grid[-2:] == (n_rows, -(-width // (block[1] or width or 1)))

    config, last = _text_config(source), module.rpartition(".")[2]
    is_mimo = str(config.get("model_type")).startswith("mimo_v2")
    n_shards = 2 if last == "gate_up_proj" else config.get("num_key_value_heads") or 1
    restarts = declared and declared[0] and last in ("qkv_proj", "k_proj", "v_proj", "gate_up_proj")
    if declared and restarts and n_shards > 1 and fits(declared, n_shards) and height // n_shards % (declared[0] or 1):
        if not fits(declared) and (is_mimo or height % grid[-2] or grid[-2] == n_shards):
            return declared, n_shards
        if not fits(declared) or (is_mimo and last == "qkv_proj"):
            raise CheckpointError(
                f"{source.path}: the scales of {module!r}, {grid}, suit both blocks that restart in each of "
                f"{n_shards} shards and blocks that do not",
                AS_STORED,
            )
    candidates = [*([declared] if declared else []), WHOLE, ROWS]
    if scale == _E8M0 and width % 32 == 0:
        candidates.append(schemes.mxfp8.block)
    is_open = declared in (None, WHOLE, ROWS) or "config_groups" in parts.quantization_config(source)
    if is_open and any(length > 128 and length % 128 == 0 for length in (height, width)):
        candidates.append(schemes.fp8_block.block)
    if found := next(filter(fits, candidates), None):
        return found, 1
    if declared is None or (declared == ROWS and 1 in grid):
        raise CheckpointError(
            f"{source.path}: the block size of {module!r}, {shape} with scales {grid}, would be a guess", AS_STORED
        )
    return declared, 1  # `weight_entry` says what does not fit


def _reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return replace(tensor, spec=TensorSpec(tensor.spec.dtype, shape))


def _arrange_scales(
    stored: Tensor, scheme: Scheme, shape: tuple[int, ...], is_swapped: bool, shards: tuple[int, int] | None
) -> Any:
    """Returns the scales as `scheme` has them. `shards` is the height of a shard and of its stored blocks."""
    scales = stored.to_numpy().view(scheme.scale.numpy)
    if scales.size == 1:
        return scales.reshape((1,) * len(shape))
    scales = scales.swapaxes(-1, -2) if is_swapped else scales
    scales = scales.reshape(*shape[:-2], -1, scheme.scales_shape(shape)[-1])
    if shards:
        height, across = shards
        shard, row = np.divmod(np.arange(0, shape[-2], scheme.block[0]), height)
        scales = scales[..., shard * -(-height // across) + row // across, :]
    return np.ascontiguousarray(scales)


def _read_rearranged(scheme: Scheme, elements: Tensor, transposed: bool, scales: Callable[[], Any]) -> Quantized:
    data = elements.data.reshape(elements.spec.shape)
    data = parts.transpose_bytes(data) if transposed else data
    return Quantized(Array.from_bytes(data, scheme.element, data.shape), scales(), scheme)
