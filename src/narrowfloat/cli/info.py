"""`narrowfloat info`."""

import difflib
import math
from contextlib import suppress
from typing import Annotated

import typer
from rich.table import Table

import narrowfloat as nf
from narrowfloat.cli import display
from narrowfloat.formats.schemes import parse_scheme
from narrowfloat.formats.spellings import SAFETENSORS_NAMES, parse_dtype


def info(
    name: Annotated[str | None, typer.Argument(metavar="[DTYPE|SCHEME]", help="Describe only this one.")] = None,
) -> None:
    """Show the dtypes, the schemes, and the back ends that this machine has."""
    if name is None:
        backends = display.table(("back end", "on this machine"), nf.backends_available().items())
        tables = [_dtypes(*nf.DTYPES.values()), _schemes(*nf.SCHEMES.values()), backends]
    elif _is_meant_as_scheme(name):
        scheme = parse_scheme("info", name)
        tables = [_schemes(scheme), _dtypes(*dict.fromkeys((scheme.element, scheme.scale)))]
    else:
        dtype, _ = parse_dtype("info", name)
        tables = [_dtypes(dtype), _values(dtype)] if dtype.is_narrow else [_dtypes(dtype)]
    out = display.console()
    for table in tables:
        out.print(table)
        out.print()


def _is_meant_as_scheme(name: str) -> bool:
    """Whether `name` looks more like a scheme than a dtype. The chosen parser reports any misspelling."""
    with suppress(nf.InvalidValueError):
        parse_dtype("info", name)
        return False
    spellings = [*nf.SCHEMES, *nf.DTYPES, *map(_short, nf.DTYPES.values()), *map(str.lower, SAFETENSORS_NAMES.values())]
    return "/" in name or difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=0)[0] in nf.SCHEMES


def _dtypes(*dtypes: nf.DType) -> Table:
    headings = ("dtype", "bits", "bias", "max", "min normal", "min", "also")
    rows = []
    for dtype in dtypes:
        specials = {"inf": dtype.has_infinity, "NaN": dtype.has_nan, "-0": dtype.has_negative_zero}
        limits = map(_number, (dtype.max, dtype.smallest_normal, dtype.smallest_subnormal))
        bits = f"{'S' * dtype.signed}E{dtype.exponent_bits}M{dtype.mantissa_bits}"
        rows.append((dtype, bits, dtype.bias, *limits, " ".join(name for name, has in specials.items() if has)))
    return display.table(headings, rows, numeric=headings[1:-1])


def _schemes(*schemes: nf.Scheme) -> Table:
    rows = []
    for scheme in schemes:
        across, along = scheme.block
        n_scales = 1 + scheme.signed_scales
        bits = scheme.element.bits + (n_scales * scheme.scale.bits / (across * along) if across and along else 0)
        block = f"{across}x{along}" if along else "row" if across else "tensor"
        scale = "2 " * scheme.signed_scales + _short(scheme.scale) + " x float32" * scheme.tensor_scaled
        rows.append((scheme, _short(scheme.element), block, scale, f"{bits:.3g}", ", ".join(scheme.rules)))
    return display.table(
        ("scheme", "element", "block", "scale", "bits", "rules, default first"), rows, numeric=["bits"]
    )


def _values(dtype: nf.DType) -> Table:
    """Returns a table of the value of each code that has no sign bit set, eight to a row."""
    headings = ("code", *(f"+{column}" for column in range(8)))
    rows = [
        (f"{start:02X}", *(_number(dtype.value(start + column)) for column in range(8)))
        for start in range(0, dtype.magnitude_mask + 1, 8)
    ]
    return display.table(headings, rows, numeric=headings[1:])


def _short(dtype: nf.DType) -> str:
    return dtype.name.rpartition("_")[2]


def _number(value: float) -> str:
    """Formats a value with at most six digits, or as 2^n if it is a very large or very small power of two."""
    fraction, exponent = math.frexp(value)
    return f"2^{exponent - 1}" if fraction == 0.5 and not -4 < exponent < 18 else f"{value:g}"
