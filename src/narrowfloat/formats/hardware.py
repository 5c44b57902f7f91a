"""What each GPU generation does natively. Everything works everywhere; this says what is fastest."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from narrowfloat.errors import InvalidValueError, UnavailableError, require
from narrowfloat.formats import dtypes, schemes
from narrowfloat.formats.dtypes import DType
from narrowfloat.formats.schemes import SCHEMES, Scheme, parse_scheme
from narrowfloat.formats.spellings import DTypeLike, dtype

Operand = DType | Scheme


@dataclass(frozen=True)
class Hardware:
    """One device architecture.

    Attributes:
        name: "cpu", "sm_90", "gfx942" and so on.
        fp8_flavour: "ocp" or "fnuz".
        native_casts: the narrow dtypes that one instruction converts float32 to.
        native_products: the operand pairs that the matrix units take. A scheme means that they also apply its scales.
    """

    name: str
    fp8_flavour: str = "ocp"
    native_casts: frozenset[DType] = frozenset()
    native_products: frozenset[tuple[Operand, Operand]] = frozenset()

    def __repr__(self) -> str:
        casts = ", ".join(sorted(map(str, self.native_casts))) or "none"
        return f"<Hardware {self.name}: {self.fp8_flavour} FP8; native casts: {casts}>"

    @property
    def e4m3(self) -> DType:
        """The FP8 dtype with three mantissa bits to use on this device."""
        return dtypes.float8_e4m3fnuz if self.fp8_flavour == "fnuz" else dtypes.float8_e4m3fn

    @property
    def e5m2(self) -> DType:
        """The FP8 dtype with two mantissa bits to use on this device."""
        return dtypes.float8_e5m2fnuz if self.fp8_flavour == "fnuz" else dtypes.float8_e5m2

    def casts_natively(self, spec: DTypeLike) -> bool:
        return dtype(spec) in self.native_casts

    def multiplies_natively(self, a: DTypeLike | Scheme, b: DTypeLike | Scheme) -> bool:
        """Returns whether the matrix units take these two dtypes or schemes without widening them."""
        return (_operand(a), _operand(b)) in self.native_products


def _operand(spec: Any) -> Operand:
    if not (isinstance(spec, Scheme) or (isinstance(spec, str) and (spec.lower() in SCHEMES or "/" in spec))):
        return dtype(spec)
    scheme = parse_scheme("multiplies_natively", spec)
    if not scheme.scale.is_narrow:  # ordinary floats scale the sums afterwards, so only the elements matter
        return scheme.element
    return replace(scheme, block=(1, scheme.block[1]))  # a taller block repeats its scale on each row


def _pairs(*groups: Collection[Operand]) -> frozenset[tuple[Operand, Operand]]:
    """Returns every ordered pair of operands that are in the same group."""
    return frozenset((a, b) for group in groups for a in group for b in group)


_OCP = frozenset({dtypes.float8_e4m3fn, dtypes.float8_e5m2})
_FNUZ = frozenset({dtypes.float8_e4m3fnuz, dtypes.float8_e5m2fnuz})
_MX = (schemes.mxfp8, schemes.mxfp8_e5m2, schemes.mxfp6, schemes.mxfp6_e3m2, schemes.mxfp4)
_MX_ELEMENTS = frozenset(scheme.element for scheme in _MX)
_HALVES = ([dtypes.float16], [dtypes.bfloat16])


def _nvidia(name: str, capability: int) -> Hardware:
    if capability >= 100:
        products = _pairs(*_HALVES, _MX_ELEMENTS, _MX, [schemes.nvfp4])
        return Hardware(name, "ocp", _MX_ELEMENTS | {dtypes.float8_e8m0fnu}, products)
    if capability >= 89:
        return Hardware(name, "ocp", _OCP, _pairs(*_HALVES, _OCP))
    return Hardware(name, native_products=_pairs(*_HALVES[: (capability >= 70) + (capability >= 80)]))


def _amd(name: str) -> Hardware:
    if name.startswith("gfx94"):
        return Hardware(name, "fnuz", _FNUZ, _pairs(*_HALVES, _FNUZ))
    if name.startswith("gfx95"):
        return Hardware(name, "ocp", _MX_ELEMENTS, _pairs(*_HALVES, _MX_ELEMENTS, _MX))
    if name.startswith("gfx12"):
        return Hardware(name, "ocp", _OCP, _pairs(*_HALVES, _OCP))
    has_matrix_units = name in ("gfx908", "gfx90a") or name.startswith("gfx11")
    return Hardware(name, native_products=_pairs(*_HALVES) if has_matrix_units else frozenset())


def hardware(device: object = None) -> Hardware:
    """Describes a device: "cpu", "cuda:1", a torch or JAX device, or an architecture such as "sm_80" or "gfx942".

    With no argument, it describes torch's current GPU, or the CPU if there is none.
    """
    if device is None:
        return hardware(_gpu_architecture("cuda") or "cpu")
    name = f"cuda:{device}" if isinstance(device, int) else str(device).lower()
    if re.fullmatch(r"(tfrt_)?cpu([:_]\d+)?", name):
        return Hardware("cpu")
    if match := re.fullmatch(r"sm_?(\d{2,3})[af]?", name):
        return _nvidia(f"sm_{match[1]}", int(match[1]))
    if match := re.fullmatch(r"(gfx(?:9[0-9a-f]{2}|1\d{3}))(:.*)?", name):
        return _amd(match[1])
    if re.fullmatch(r"(cuda|rocm)(:\d+)?", name):
        require("torch", f"hardware: device {name!r}", "gpu")
        if architecture := _gpu_architecture(name.replace("rocm", "cuda")):
            return hardware(architecture)
        raise UnavailableError(f"hardware: torch finds no device {name!r}", "name an architecture such as 'sm_90'")
    raise InvalidValueError(
        f"hardware: unknown device {device!r}", "pass 'cpu', 'cuda:0' or a name like 'sm_90', 'gfx942'"
    )


def _gpu_architecture(device: str) -> str | None:
    try:
        import torch
    except ImportError:
        return None
    if (torch.device(device).index or 0) >= torch.cuda.device_count():
        return None
    properties = torch.cuda.get_device_properties(device)
    return str(properties.gcnArchName) if torch.version.hip else f"sm_{properties.major}{properties.minor}"
