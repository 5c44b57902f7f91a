"""Block-scaled formats: an element dtype, a block shape and a scale dtype."""

import re
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral

from narrowfloat.errors import InvalidTypeError, InvalidValueError, check_choice
from narrowfloat.formats import dtypes
from narrowfloat.formats.dtypes import DType
from narrowfloat.formats.spellings import DTypeLike, parse_dtype

Block = tuple[int | None, int | None]
_COMPOSED_NAME = re.compile(r"(\w+)/(\d+|all)x(\d+|all)/(\w+)(/tensor)?(/signed)?")
_WIDTH = re.compile(r"(?:fp?|float|mx|mxf)([468])")
_OTHER_FORMAT = re.compile(
    r"nf4|(mx|u)?int\d+.*|w\d+a\d+.*|[48][_-]?bits?|i?q\d(_\w+)?|tq\d_\d|awq|gptq|hqq|aqlm|exl\d|bnb.*|bitsandbytes"
)


@dataclass(frozen=True, init=False, repr=False)
class Scheme:
    """How a tensor is split into blocks, and how its elements and their scales are encoded.

    Attributes:
        element: the dtype of the elements.
        block: (across, along). `along` runs along the blocked axis, and `across` along the last of the other axes.
            `None` is the whole axis, and (None, None) the whole tensor.
        scale: the dtype of each block's scale.
        tensor_scaled: whether one float32 multiplies all the scales.
        signed_scales: whether a block has two scales, for its positive and its negative elements.
    """

    element: DType
    block: Block
    scale: DType
    tensor_scaled: bool
    signed_scales: bool

    def __init__(
        self,
        *,
        element: DTypeLike,
        block: Block,
        scale: DTypeLike,
        tensor_scaled: bool = False,
        signed_scales: bool = False,
    ) -> None:
        element, scale = parse_dtype("Scheme", element)[0], parse_dtype("Scheme", scale)[0]
        if not (element.is_narrow and element.signed):
            raise InvalidValueError(f"Scheme: {element} cannot be an element", "choose a signed FP8, FP6 or FP4 dtype")
        if not scale.has_nan or scale.bits > 32:
            raise InvalidValueError(f"Scheme: {scale} cannot be a scale", "choose FP8, float16, bfloat16 or float32")
        if tensor_scaled and scale.exponent_bits >= dtypes.float32.exponent_bits:
            raise InvalidValueError(
                f"Scheme: {scale} scales span float32's range, so a tensor scale adds nothing",
                "pass tensor_scaled=False or a scale such as float8_e4m3fn",
            )
        self.__dict__.update(
            element=element,
            block=_check_block(block),
            scale=scale,
            tensor_scaled=bool(tensor_scaled),
            signed_scales=bool(signed_scales),
        )
        self.composed_name  # noqa: B018  (cached now, since torch.compile reads it but cannot compute it)

    def __repr__(self) -> str:
        if self.name in SCHEMES:
            return f"narrowfloat.{self.name}"
        flags = "".join(f", {flag}=True" for flag in ("tensor_scaled", "signed_scales") if getattr(self, flag))
        return f"Scheme(element={self.element.name!r}, block={self.block}, scale={self.scale.name!r}{flags})"

    def __str__(self) -> str:
        return self.name

    @cached_property
    def name(self) -> str:
        """A preset's name, or else `composed_name`."""
        return next((name for name, preset in SCHEMES.items() if preset == self), self.composed_name)

    @cached_property
    def composed_name(self) -> str:
        """A name made from the fields, such as "float4_e2m1fn/1x16/float8_e4m3fn/tensor"."""
        block = "x".join(str(side or "all") for side in self.block)
        return f"{self.element}/{block}/{self.scale}" + "/tensor" * self.tensor_scaled + "/signed" * self.signed_scales

    @cached_property
    def rules(self) -> tuple[str, ...]:
        """The scale rules that apply, the default first."""
        searches: tuple[str, ...]
        if not self.scale.has_zero:
            plain = ["rceil", "floor", "ceil", "even"]
            if self.element.bits == 4:
                plain = ["even", "floor", "ceil", "rceil"]
            searches = ("search",)
        elif self.scale.is_narrow or self.tensor_scaled:
            plain, searches = ["amax"], ("four_over_six", "search") if self.element.bits == 4 else ("search",)
        else:
            plain, searches = ["amax", "rceil"], ()
        return (*plain, *(() if self.signed_scales else searches))

    @property
    def default_rule(self) -> str:
        return self.rules[0]

    def block_shape(self, ndim: int, axis: int) -> tuple[int | None, ...]:
        """Returns a block's extent along each axis of a tensor that is blocked along `axis`."""
        if self.block == (None, None):
            return (None,) * ndim
        sides: list[int | None] = [1] * ndim
        if ndim > 1:
            sides[-2 if axis % ndim == ndim - 1 else -1] = self.block[0]
        if ndim > 0:
            sides[axis] = self.block[1]
        return tuple(sides)

    def scales_shape(self, shape: tuple[int, ...], axis: int = -1) -> tuple[int, ...]:
        """Returns the shape of the scales. Signed scales alternate along `axis`: positive, then negative."""
        sides = self.block_shape(len(shape), axis)
        counts = [-(-length // side) if side else 1 for length, side in zip(shape, sides, strict=True)]
        if self.signed_scales:
            counts = counts or [1]
            counts[axis] *= 2
        return tuple(counts)


def _check_block(block: object) -> Block:
    if isinstance(block, tuple | list) and len(block) == 2:
        across, along = block
        if all(side is None or (isinstance(side, Integral) and int(side) > 0) for side in block):
            return (across and int(across), along and int(along))
    raise InvalidValueError(
        f"Scheme: block is {block!r}", "pass two positive integers such as (1, 32), with None for a whole axis"
    )


def _mx(element: DType) -> Scheme:
    return Scheme(element=element, block=(1, 32), scale=dtypes.float8_e8m0fnu)


def _fp8(block: Block) -> Scheme:
    return Scheme(element=dtypes.float8_e4m3fn, block=block, scale=dtypes.float32)


mxfp8 = _mx(dtypes.float8_e4m3fn)
mxfp8_e5m2 = _mx(dtypes.float8_e5m2)
mxfp6 = _mx(dtypes.float6_e2m3fn)
mxfp6_e3m2 = _mx(dtypes.float6_e3m2fn)
mxfp4 = _mx(dtypes.float4_e2m1fn)
nvfp4 = Scheme(element=dtypes.float4_e2m1fn, block=(1, 16), scale=dtypes.float8_e4m3fn, tensor_scaled=True)
fp8_tensor = _fp8((None, None))
fp8_row = _fp8((1, None))
fp8_group = _fp8((1, 128))
fp8_block = _fp8((128, 128))
amxfp4 = Scheme(element=dtypes.float4_e2m1fn, block=(1, 32), scale=dtypes.float8_e5m2, signed_scales=True)

SCHEMES = {name: value for name, value in list(globals().items()) if isinstance(value, Scheme)}
"""The presets by name."""


def scheme(spec: str | Scheme) -> Scheme:
    """Returns the `Scheme` for a preset's name or a composed name. A `Scheme` is returned as it is."""
    return parse_scheme("scheme", spec)


def parse_scheme(operation: str, spec: object) -> Scheme:
    if isinstance(spec, Scheme):
        return spec
    if not isinstance(spec, str):
        raise InvalidTypeError(
            f"{operation}: {spec!r} is not a scheme",
            "pass a name such as 'mxfp4' or a Scheme (to convert to a dtype without scales, use cast)",
        )
    if match := _COMPOSED_NAME.fullmatch(name := spec.lower()):
        element, across, along, scale, tensor, signed = match.groups()
        block = (None if across == "all" else int(across), None if along == "all" else int(along))
        return Scheme(element=element, block=block, scale=scale, tensor_scaled=bool(tensor), signed_scales=bool(signed))
    if name in SCHEMES:
        return SCHEMES[name]
    if width := _WIDTH.fullmatch(name):
        names = ", ".join(each for each, preset in SCHEMES.items() if preset.element.bits == int(width[1]))
        raise InvalidValueError(
            f"{operation}: {spec!r} is a width, not a scheme", f"the FP{width[1]} schemes are {names}"
        )
    if _OTHER_FORMAT.fullmatch(name):
        raise InvalidValueError(
            f"{operation}: {spec.upper()} is another format, which narrowfloat does not write",
            "it has FP8, FP6 and FP4 schemes, such as nvfp4 or mxfp4 for 4 bits and fp8_row or mxfp8 for 8",
        )
    return SCHEMES[check_choice(operation, "scheme", spec, SCHEMES)]
