"""The manual's examples run, and its tables say what the code does.

A ```python block is left out if the line above it is `<!-- not run: REASON -->`, or if it would download a model.
tests/cli/test_manual.py runs the latter with a local model.
"""

import math
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import narrowfloat as nf

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^(<!-- not run.*-->\n)?```python\n((?s:.*?))^```$", re.MULTILINE)
HUB_OWNER = "HuggingFaceTB/"


def program(page):
    """The page's examples, on the lines that they have in the page."""
    text, source = page.read_text(), ""
    for block in BLOCK.finditer(text):
        if not block[1] and HUB_OWNER not in block[2]:
            source += "\n" * (text.count("\n", 0, block.start(2)) - source.count("\n")) + block[2]
    return source


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, id=page.name, marks=[pytest.mark.triton] * ("triton.jit" in program(page))) for page in PAGES],
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / f"{page.stem}_md.py"  # Triton reads a kernel's source from its file
    script.write_text(program(page))
    runpy.run_path(str(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_repository_paths_exist(page):
    """Checks paths from the repository's root, and bare names of C++ and CUDA files."""
    text = page.read_text()
    paths = re.findall(r"(?<![\w./-])(?:benchmarks|csrc|docs|examples|src|tests)/[\w./-]*[\w/]", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []
    sources = {path.name for folder in ("csrc", "src") for path in (ROOT / folder).rglob("*")}
    assert set(re.findall(r"`(\w+\.(?:h|cpp|cu|cuh))`", text)) - {"llama.cpp"} <= sources


def table(page, *header):
    """The rows of the table whose first columns are `header`, without backticks."""
    text = (ROOT / "docs" / page).read_text().replace("`", "")
    lines = text[text.index(f"| {' | '.join(header)} |") :].partition("\n\n")[0].splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def number(value):
    return f"{value:g}" if 1 <= value < 1e5 else f"2^{math.log2(value):g}"


def test_the_table_of_dtypes():
    assert table("reference/formats.md", "dtype", "bits") == [
        [
            *map(str, (d.name, d.bits, d.exponent_bits, d.mantissa_bits, d.bias)),
            *(number(d.max), number(d.smallest_normal), number(d.smallest_subnormal) if d.has_zero else "none"),
            *("yes" if has else "no" for has in (d.has_infinity, d.has_nan, d.has_negative_zero)),
        ]
        for d in nf.DTYPES.values()
    ]


def test_the_table_of_schemes():
    assert table("reference/formats.md", "scheme", "element") == [
        [
            s.name,
            s.element.name,
            " x ".join(str(side or "all") for side in s.block),
            s.scale.name + ", and a global scale" * s.tensor_scaled + ", one for each sign" * s.signed_scales,
            ", ".join(s.rules),
        ]
        for s in nf.SCHEMES.values()
    ]


def test_the_table_of_hardware():
    for name, *cells in table("reference/formats.md", "architecture"):
        device = nf.hardware(name)
        casts = [each.partition("_")[2] for each in nf.DTYPES if device.casts_natively(each)]
        scaled = [label for label, s in (("MX", "mxfp4"), ("NVFP4", "nvfp4")) if device.multiplies_natively(s, s)]
        assert cells == [device.fp8_flavour, ", ".join(casts) or "none", ", ".join(scaled) or "none"]


def test_the_thresholds_of_the_scale_rules():
    for rule, _, *thresholds, _ in table("reference/numerics.md", "rule", "the scale is doubled when"):
        for scheme, threshold in zip((nf.mxfp4, nf.mxfp8), thresholds, strict=True):
            if threshold:
                _, relation, f = threshold.split()
                around = np.nextafter(np.float32(f), np.float32([[0], [f], [2]]))[1 if f == "1" else 0 :]
                found, floor = (nf.quantize(around, scheme, scale_rule=r).scales.codes() for r in (rule, "floor"))
                assert (found > floor).ravel().tolist() == [False, relation == ">=", True][-len(around) :]


def test_every_device_function_is_listed():
    import narrowfloat.triton as nt

    listed = [name for _, names in table("guides/write-a-kernel.md", "task", "functions") for name in names.split(", ")]
    assert sorted([*listed, "emulate_fp8", "Emulation"]) == sorted(nt.__all__)  # those two are for the host


# The table of differences from torchao: (values, rules), then (scale code, first decoded value) for them and for us.
MX_DIFFERENCES = [
    ([6 * 2**20 + 0.5], "rceil", (147, 6 * 2**20), (148, 6 * 2**20)),
    ([2**-126], "floor ceil even", (0, 2**-127), (0, 2**-126)),
    ([2**-126], "rceil", (0, 0), (0, 2**-126)),
    ([3.4e38], "ceil even rceil", (253, np.inf), (252, 6 * 2.0**125)),
    ([np.inf, 1], "floor ceil even", (253, np.inf), (255, np.nan)),
    ([np.inf, 1], "rceil", (254, np.inf), (255, np.nan)),
]
# (values, tensor scale), then the last values decoded by them and by us.
NVFP4_DIFFERENCES = [
    ([11.25, 2.34375, 4.6875, 9.375], 1.0, [2.8125, 5.625, 11.25], [1.875, 3.75, 7.5]),
    ([0.01171875], 1.0, [0.015625], [0.01171875]),
    ([0], None, [np.nan], [0]),
    ([np.nan] * 16 + [2688], None, [np.nan], [2688]),
    ([np.inf] * 16 + [2688], None, [np.nan], [2688]),
    ([np.inf], 1.0, [2688], [np.nan]),
]


def filled_up(values):
    return torch.tensor([values + [0] * (32 - len(values))], dtype=torch.float32)


@pytest.mark.parametrize(("values", "rules", "theirs", "ours"), MX_DIFFERENCES)
def test_mx_differs_from_torchao_as_documented(values, rules, theirs, ours):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor, ScaleCalculationMode

    for rule in rules.split():
        peer = MXTensor.to_mx(filled_up(values), torch.float4_e2m1fn_x2, 32, ScaleCalculationMode[rule.upper()])
        q = nf.quantize(filled_up(values), "mxfp4", scale_rule=rule)
        np.testing.assert_equal((peer.scale.view(torch.uint8).item(), peer.dequantize()[0, 0].item()), theirs)
        np.testing.assert_equal((q.scales.codes().item(), nf.dequantize(q)[0, 0].item()), ours)


@pytest.mark.parametrize(("values", "t", "theirs", "ours"), NVFP4_DIFFERENCES)
def test_nvfp4_differs_from_torchao_as_documented(values, t, theirs, ours):
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    x, last = filled_up(values), slice(len(values) - len(ours), len(values))
    their_t = per_tensor_amax_to_scale(x.abs().max()) if t is None else torch.tensor(t)
    np.testing.assert_equal(NVFP4Tensor.to_nvfp4(x, per_tensor_scale=their_t).dequantize()[0, last].tolist(), theirs)
    np.testing.assert_equal(nf.dequantize(nf.quantize(x, "nvfp4", tensor_scale=t))[0, last].tolist(), ours)


def test_torchao_refuses_short_blocks_and_float16():
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    for x in (torch.ones(2, 33), torch.ones(2, 32, dtype=torch.float16)):
        with pytest.raises(AssertionError):
            to_mx(x, torch.float8_e4m3fn, 32)
        assert nf.quantize(x, "mxfp8").shape == x.shape
