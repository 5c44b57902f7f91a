"""`cast`, `quantize` and `dequantize` under JAX's transformations, against the eager calls on NumPy arrays."""

from functools import partial

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from support import PRESET_RULES, assert_same_bits, assert_same_values, awkward, seeded, ties_and_neighbours

import narrowfloat as nf
from narrowfloat.formats.rules import ROUNDINGS
from narrowfloat.ops.jax import softfloat


def exported(function, level=0):
    """Runs the ordinary operations that other platforms get. `level` is LLVM's, whose optimizations take seconds."""

    def run(*arguments):
        program = jax.export.export(jax.jit(function))(*arguments)
        return jax.jit(program.call, compiler_options={"xla_backend_optimization_level": level})(*arguments)

    return run


@pytest.fixture
def all_cases(pytestconfig):
    if not pytestconfig.getoption("all_cases"):
        pytest.skip("needs --all-cases, because each case compiles for seconds")


both_paths = pytest.mark.parametrize("trace", [jax.jit, exported])
X = awkward((21, 70))
FINITE = np.random.default_rng(0).standard_normal((3, 20, 40), np.float32)
ODD = nf.Scheme(element="e3m2", block=(3, 5), scale="float16", signed_scales=True)
OPTIONS = {
    "stochastic": (X, "fp8_row", {"axis": 0, **seeded("stochastic")}),
    "transform": (X.astype(ml_dtypes.bfloat16), "mxfp6", {"transform": nf.Hadamard(3), "layout": "cublas"}),
    "aiter": (FINITE.astype(np.float16), "mxfp4", {"axis": -2, "layout": "aiter", "rounding": "up"}),
    "split blocks": (FINITE, ODD, {"axis": 0}),
    "search": (X, "mxfp4", {"scale_rule": "search"}),
    "tensor scales": (FINITE, "nvfp4", {"tensor_scale": [0.01, 0.5, 3]}),
    "scales": (FINITE, "fp8_tensor", {"scales": np.float32([1, 0, 0.3]).reshape(3, 1, 1)}),
    "scalar": (np.float32(-3.3), "amxfp4", {}),
    "empty": (X[:, :0], "fp8_row", {}),
    "empty and signed": (X[:, :0], "amxfp4", {}),
}


def check_quantize(trace, x, scheme, **options):
    def function(x):
        q = nf.quantize(x, scheme, **options)
        return q, nf.dequantize(q, x.dtype)

    (q, values), (expected, expected_values) = trace(function)(jnp.asarray(x)), function(x)
    assert jax.tree.structure(q) == jax.tree.structure(expected) and q.elements.framework == "jax"
    assert_same_bits(q, expected)
    assert_same_values(values, expected_values)


@both_paths
@pytest.mark.parametrize("case", OPTIONS)
def test_every_option_gives_the_eager_bytes(trace, case):
    x, scheme, options = OPTIONS[case]
    check_quantize(trace, x, scheme, **options)


@pytest.mark.parametrize("scheme", nf.SCHEMES)
def test_every_scheme_gives_the_eager_bytes(scheme):
    check_quantize(jax.jit, X, scheme)


@pytest.mark.parametrize(("scheme", "rule"), PRESET_RULES)
def test_every_rule_lowers_to_the_eager_bytes(scheme, rule, all_cases):
    check_quantize(partial(exported, level=3), awkward((131, 150)), scheme, scale_rule=rule)


@both_paths
@pytest.mark.parametrize(
    ("name", "rounding"),
    [(name, ROUNDINGS[i % len(ROUNDINGS)]) for i, name in enumerate(n for n, d in nf.DTYPES.items() if d.is_narrow)],
)
def test_a_cast_gives_the_eager_bytes(trace, name, rounding):
    def function(x):
        return nf.cast(x, name, **seeded(rounding)), nf.cast(x, name, saturate=False, packed=False)

    x = ties_and_neighbours(nf.dtype(name), np.float32)[1:]
    assert [each.tobytes() for each in trace(function)(x)] == [each.tobytes() for each in function(x)]


@pytest.mark.parametrize(("ours", "numpys"), [("multiply", np.multiply), ("divide", np.divide), ("add", np.add)])
def test_the_lowered_arithmetic_is_ieee_754s(ours, numpys):
    rng = np.random.default_rng(0)
    bits = rng.integers(1, 1 << 32, (2, 300_000), np.uint32)
    bits[:, ::3] &= 0x8FFFFFFF  # tiny values and subnormals
    bits[:, ::2] &= 0xFFFFF001  # short significands, which make ties
    bits[:, :4] = np.float32([[np.inf, 0, np.inf, -0.0], [np.inf, np.inf, -1, 1]]).view(np.uint32)
    bits[1] |= bits[1] << 1 == 0
    with np.errstate(all="ignore"):
        assert_same_values(np.asarray(getattr(softfloat, ours)(*bits)).view(np.float32), numpys(*bits.view(np.float32)))


@both_paths
def test_seeds_and_scales_may_be_traced(trace):
    def function(x, seed, scales, t):
        return nf.quantize(x, "nvfp4", scales=scales, tensor_scale=t, rounding="stochastic", seed=seed)

    q = nf.quantize(FINITE * 2, "nvfp4")
    arguments = FINITE, np.int32(-7), q.scales, q.tensor_scale
    assert_same_bits(trace(function)(*arguments), function(*arguments))


@both_paths
def test_jaxs_own_narrow_arrays_are_dequantized(trace):
    arrays = [jnp.asarray(FINITE[0]).astype(dtype) for dtype in (jnp.float8_e5m2, jnp.float4_e2m1fn)]
    for values, array in zip(trace(lambda arrays: list(map(nf.dequantize, arrays)))(arrays), arrays, strict=True):
        assert_same_values(values, np.asarray(array).astype(np.float32))


@pytest.mark.parametrize(
    "function",
    [
        partial(nf.cast, dtype="e2m3"),
        partial(nf.cast, dtype="e2m1", **seeded("stochastic")),
        partial(nf.quantize, scheme="mxfp4", axis=0, layout="cublas"),
        *(partial(nf.quantize, scheme=scheme) for scheme in ("nvfp4", "fp8_tensor", "fp8_block")),
    ],
)
def test_vmap_gives_each_sample_its_own_result(function):
    batch = jax.vmap(function, in_axes=1)(jnp.asarray(FINITE.swapaxes(0, 1)))
    values = jax.vmap(nf.dequantize)(batch)
    for i, sample in enumerate(FINITE):
        assert_same_bits(jax.tree.map(lambda leaf, i=i: leaf[i], batch), function(sample))
        assert_same_bits(batch[i], function(sample))
        assert_same_values(values[i], nf.dequantize(function(sample)))


def test_vmap_and_scan_take_a_stack_apart():
    for q in (nf.quantize(FINITE, "mxfp6", layout="cublas").T, nf.quantize(FINITE, "nvfp4", tensor_scale=[1, 2, 3])):
        assert_same_values(jax.vmap(nf.dequantize)(q), nf.dequantize(q))
        assert_same_values(jax.lax.map(nf.dequantize, q), nf.dequantize(q))
    square = X[:20, :20]
    assert_same_bits(jax.vmap(partial(nf.quantize, scheme="fp8_row"))(square), nf.quantize(square, "fp8_row"))


@pytest.mark.parametrize(
    "batch",
    [
        lambda: jax.vmap(partial(nf.cast, dtype="e2m1"), out_axes=1)(X[:4, :8]),  # 4 samples of 4 bytes
        lambda: jax.vmap(partial(nf.quantize, scheme="amxfp4", axis=0), out_axes=1)(FINITE[:2, :2]),
        lambda: jax.vmap(partial(nf.quantize, scheme="nvfp4"))(X),  # a tensor scale for each row
        lambda: jax.vmap(partial(nf.quantize, scheme="fp8_block"))(X),
        lambda: jax.tree.map(lambda leaf: leaf[1], nf.quantize(np.ones((200, 8)), "fp8_block")),
        lambda: jax.tree.map(lambda leaf: leaf[None] if leaf.shape[-1] == 3 else leaf, nf.quantize(X, "mxfp4")),
    ],
    ids=range(6),
)
def test_a_batch_that_no_single_tensor_describes_is_never_decoded(batch):
    value = batch()
    with pytest.raises(nf.InvalidValueError, match="pass it to vmap again"):
        nf.dequantize(value)


def test_conversions_are_detached_as_in_torch():
    def rounded(x):
        return nf.dequantize(nf.quantize(x, "fp8_row"))

    assert_same_values(jax.grad(lambda x: (rounded(x) * x).sum())(FINITE), rounded(FINITE))


def test_a_constant_weight_stays_packed_in_the_program():
    q = nf.quantize(jnp.asarray(FINITE[0]), "fp8_row")
    program = jax.make_jaxpr(lambda: nf.dequantize(q.T))()
    assert all(each.shape != (40, 20) for each in program.consts) and "narrowfloat_dequantize" in str(program)


def test_constants_can_be_computed_while_tracing():
    x = jnp.ones(2)

    def function():
        with jax.ensure_compile_time_eval():
            return nf.cast(x, "e2m1").tolist()

    assert jax.jit(function)() == [1, 1]


def test_every_platform_gets_ordinary_operations():
    def function(x):
        w = nf.quantize(x, "nvfp4", transform="hadamard", **seeded("stochastic"))
        return nf.linear(x, w, activations="mxfp8", out_dtype="e4m3fn"), nf.dequantize(w)

    for platforms in (["tpu"], ["cpu", "cuda", "rocm"]):
        assert "custom_call" not in jax.export.export(jax.jit(function), platforms=platforms)(X).mlir_module()
    assert "custom_call" not in jax.jit(function).trace(X).lower(lowering_platforms=("cuda",)).as_text()


def test_what_cannot_be_lowered_is_refused():
    search = jax.jit(partial(nf.quantize, scheme="nvfp4", scale_rule="search"))
    with pytest.raises(nf.InvalidValueError, match="sums in float64, which tpu may lack"):
        jax.export.export(search, platforms=["tpu"])(X)
    with jax.enable_x64():
        function, x = partial(nf.cast, dtype="e4m3fn"), np.float64([1.0625 + 1e-12])
        assert jax.jit(function)(x).item() == 1.125
        with pytest.raises(nf.InvalidValueError, match="float64 only on a CPU"):
            exported(function)(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: nf.quantize(x, "mxfp4", axis=2), "axis is 2"),
        (lambda x: nf.quantize(x, "nvfp4", tensor_scale=-1.0), "positive, finite"),
        (lambda x: nf.quantize(x, "mxfp4", scales=x[:, :3]), "traced ones are float32"),
        (lambda x: nf.cast(x.astype(int), "e5m2"), "the input is int32"),
        (lambda x: nf.cast(x, "e5m2", rounding="stochastic", seed=jax.random.key(0)), "pass one integer"),
        (lambda x: nf.dequantize(x), "the input is float32"),
        (lambda x: nf.dequantize(nf.cast(x, "e5m2"), "float64"), "jax_enable_x64"),
        (lambda x: nf.quantize_both(x, "mxfp8"), "outside jit"),
    ],
)
def test_bad_arguments_are_refused_while_tracing(function, message):
    with pytest.raises(nf.Error, match=message):
        jax.eval_shape(function, X)
