"""`torch.func`, `torch.vmap`, forward-mode AD and `torch.jit.trace`, against torch on dequantized weights."""

import copy
import itertools

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import narrowfloat as nf
import narrowfloat.torch as nft

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning", "ignore::torch.jit.TracerWarning")
OFFSETS = [1, 3, 3, 5]  # of six rows, the first and the last are in no group


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def grouped(x, w, bias, offsets=OFFSETS):
    groups = [x[start:stop] @ w[e].T + bias[e] for e, (start, stop) in enumerate(itertools.pairwise(offsets))]
    return functional.pad(torch.cat(groups), (0, 0, offsets[0], len(x) - offsets[-1]))


def products(name, scheme="fp8_row"):
    """Ours and torch's, each a function of x [6, 32] and a bias [3, 8]."""
    stack = nf.quantize(torch.randn(3, 8, 32) / 6, scheme)
    values = nf.dequantize(stack)
    q, w, held_by_numpy = stack[0], values[0], stack[0].to_numpy()
    layer, experts = nft.Linear(q, torch.zeros(8)), nft.GroupedLinear(stack, torch.zeros(3, 8))
    return {
        "linear": (lambda x, b: nf.linear(x, q, b[0]), lambda x, b: x @ w.T + b[0]),
        "NumPy's weight": (lambda x, b: nf.linear(x, held_by_numpy, b[0]), lambda x, b: x @ w.T + b[0]),
        "ordinary weight": (lambda x, b: nf.linear(x, w, b[0]), lambda x, b: x @ w.T + b[0]),
        "matmul": (lambda x, b: nf.matmul(x, q.T) + b[0], lambda x, b: x @ w.T + b[0]),
        "vector": (lambda x, b: nf.matmul(x[0], stack.T) + b, lambda x, b: values @ x[0] + b),
        "on the left": (lambda x, b: nf.matmul(q, x.T) + b[0, 0], lambda x, b: w @ x.T + b[0, 0]),
        "grouped": (lambda x, b: nf.grouped_linear(x, stack, OFFSETS, b), lambda x, b: grouped(x, values, b)),
        "Linear": (lambda x, b: func.functional_call(layer, {"bias": b[0]}, x), lambda x, b: x @ w.T + b[0]),
        "weight.T": (lambda x, b: x @ layer.weight.T + b[0], lambda x, b: x @ w.T + b[0]),
        "GroupedLinear": (
            lambda x, b: func.functional_call(experts, {"bias": b}, (x, torch.tensor(OFFSETS))),
            lambda x, b: grouped(x, values, b),
        ),
    }[name]


def dual(f, x, b):
    with torch.no_grad(), forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()), forward_ad.make_dual(b, b.cos()))))


def counted(f, x, b):
    with FlopCounterMode(display=False):
        return dual(f, x, b)


def loss(f):
    return lambda x, b: f(x, b).sin().sum()


def batch(x):
    return torch.stack([x, x.cos(), -2 * x, x.exp()])


def backward_through_vmap(f, x, b):
    inputs = batch(x).requires_grad_(), b.clone().requires_grad_()
    return torch.autograd.grad(torch.vmap(loss(f), (0, None))(*inputs).sum(), inputs)


TRANSFORMS = {
    "dual": dual,
    "dual under a dispatch mode": counted,
    "jvp": lambda f, x, b: func.jvp(f, (x, b), (x.cos(), b.cos())),
    "jvp of the bias": lambda f, x, b: func.jvp(lambda b: f(x, b), (b,), (b.cos(),)),
    "grad": lambda f, x, b: func.grad(loss(f), (0, 1))(x, b),
    "vmap": lambda f, x, b: torch.vmap(f, (2, None))(batch(x).movedim(0, 2), b),
    "vmap of both": lambda f, x, b: torch.vmap(f)(batch(x), batch(b)),
    "vmap twice": lambda f, x, b: torch.vmap(torch.vmap(f, (0, None)), (None, 0))(batch(x), batch(b)),
    "gradient of each sample": lambda f, x, b: torch.vmap(func.grad(loss(f), (0, 1)), (0, None))(batch(x), b),
    "backward through vmap": backward_through_vmap,
    "jacrev": lambda f, x, b: func.jacrev(f, (0, 1))(x, b),
    "jacfwd": lambda f, x, b: func.jacfwd(f, (0, 1))(x, b),
    "hessian": lambda f, x, b: func.hessian(loss(f))(x, b),
    "jacfwd twice": lambda f, x, b: func.jacfwd(func.jacfwd(lambda s: loss(f)(x * s, b * s)))(torch.tensor(0.7)),
}
NAMES = ["linear", "NumPy's weight", "ordinary weight", "matmul", "vector", "on the left", "grouped"]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", [*NAMES, "Linear", "weight.T", "GroupedLinear"])
def test_a_transformed_product_is_torch_s(name, transform):
    (ours, theirs), x, bias = products(name), torch.randn(6, 32), torch.randn(3, 8)
    for _ in range(2):  # before and after a plain call has been cached
        close(TRANSFORMS[transform](ours, x, bias), TRANSFORMS[transform](theirs, x, bias))
        close(ours(x, bias), theirs(x, bias))


@pytest.mark.parametrize("transform", ["dual", "jvp", "grad", "vmap"])
def test_a_compiled_transform_is_torch_s(transform):
    (ours, theirs), x, bias = products("linear"), torch.randn(6, 32), torch.randn(3, 8)
    expected = TRANSFORMS[transform](theirs, x, bias)
    torch.compiler.reset()
    close(torch.compile(TRANSFORMS[transform], backend="aot_eager")(ours, x, bias), expected)


def test_a_function_compiled_earlier_keeps_its_tangent():
    (ours, theirs), x, bias = products("linear"), torch.randn(6, 32), torch.randn(3, 8)
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="eager")
    with torch.no_grad():
        compiled(x, bias)
    close(dual(compiled, x, bias), dual(theirs, x, bias))


@pytest.mark.parametrize("transform", ["dual", "jvp"])
def test_an_exported_program_refuses_a_tangent(transform):
    layer, x = nft.Linear(nf.quantize(torch.randn(8, 32), "mxfp4")), torch.randn(6, 32)
    program = torch.export.export(layer, (x,)).module()
    with pytest.raises(nf.InvalidTypeError, match="forward-mode"):
        TRANSFORMS[transform](lambda x, b: program(x), x, x)


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8_row", "mxfp4"])
def test_weights_may_be_arguments_and_modules_an_ensemble(scheme):
    layers, x = [nft.Linear.from_module(nn.Linear(32, 8), scheme) for _ in range(3)], torch.randn(5, 32)
    q = layers[0].weight.value
    close(func.grad(lambda x, q: nf.linear(x, q).sum())(x, q), nf.dequantize(q).sum(0).expand(5, 32))
    found = torch.vmap(lambda state: func.functional_call(layers[0], state, x))(func.stack_module_state(layers))
    close(found, torch.stack([functional.linear(x, each.weight.dequantize(), each.bias) for each in layers]))


def test_two_ordinary_operands_both_have_tangents_but_one_gradient():
    a, b = torch.randn(4, 8), torch.randn(8, 3)
    close(*(func.jvp(f, (a, b), (a.cos(), b.cos())) for f in (nf.matmul, torch.matmul)))
    w = nn.Parameter(b.T)
    close(*(dual(lambda x, _, f=f: f(x, w), a, a) for f in (nf.linear, functional.linear)))
    close(*(func.grad(loss(f), 1)(a, b) for f in (nf.matmul, torch.matmul)))
    with pytest.raises(nf.InvalidValueError, match="a weight gets no gradient"):
        func.grad(loss(nf.linear), 1)(a, b.T)


def test_samples_share_no_scale_and_there_may_be_none():
    q, x = nf.quantize(torch.randn(8, 32), "fp8_row"), batch(torch.randn(6, 32))
    rounded = torch.stack([nf.dequantize(nf.quantize(each, "fp8_tensor")) for each in x])
    f = torch.vmap(lambda x: nf.linear(x, q, activations="fp8_tensor"))
    close(f(x), rounded @ nf.dequantize(q).T)
    assert f(x[:0]).shape == (0, 6, 8)


def test_embedding_and_experts_are_batched():
    q, index = nf.quantize(torch.randn(9, 32), "nvfp4"), torch.randint(9, (4, 3))
    assert torch.equal(torch.vmap(nft.Embedding(q))(index), nf.dequantize(q)[index])
    stacks = {name: nf.quantize(torch.randn(9, 32, 32) / 6, "mxfp4") for name in ("up_proj", "down_proj")}
    experts = nft.Experts({name: nft.GroupedLinear(each) for name, each in stacks.items()}, torch.tanh)
    up, down = map(nf.dequantize, stacks.values())

    def expected(x, share):
        return torch.einsum("tek,tenk,te->tn", torch.einsum("tk,tenk->ten", x, up[index]).tanh(), down[index], share)

    x, share = torch.randn(4, 32), torch.rand(4, 3)
    for name in ("jvp", "gradient of each sample"):
        close(TRANSFORMS[name](lambda x, s: experts(x, index, s), x, share), TRANSFORMS[name](expected, x, share))


ROUNDINGS = {
    "cast": lambda x: nf.dequantize(nf.cast(x, "e2m1")),
    "quantize": lambda x: nf.dequantize(nf.quantize(x, "nvfp4", tensor_scale=nf.tensor_scale([x], "nvfp4"))),
    "quantize_both": lambda x: nf.dequantize(nf.quantize_both(x, "fp8_row")[1].T).T,
    "dequantize": lambda x: nf.dequantize(x.to(torch.float8_e4m3fn)),
}


@pytest.mark.parametrize("name", ROUNDINGS)
def test_rounding_has_no_derivative_and_refuses_a_batch(name):
    rounded, x = ROUNDINGS[name], torch.randn(6, 32)
    close(func.grad(lambda x: (x * rounded(x)).sum())(x), rounded(x))
    close(func.jvp(lambda x: x + rounded(x), (x,), (x.cos(),)), (x + rounded(x), x.cos()))
    close(dual(lambda x, _: x + rounded(x), x, x), (x + rounded(x), x.cos()))
    with pytest.raises(nf.InvalidTypeError, match=r"torch\.vmap cannot batch"):
        torch.vmap(rounded)(batch(x))


@pytest.mark.parametrize("transform", ["dual", "jvp", "grad", "vmap"])
def test_training_linear_refuses_a_transform(transform):
    layer, x = nft.TrainingLinear(32, 8, scheme="mxfp8"), torch.randn(6, 32)
    with pytest.raises(nf.InvalidTypeError, match="TrainingLinear: the layer does not run under"):
        TRANSFORMS[transform](lambda x, _: layer(x), x, x)


def test_what_cannot_be_followed_is_refused():
    q, x = nf.quantize(torch.randn(8, 32), "mxfp4"), torch.randn(6, 32)
    for f in (lambda x: nf.linear(x, q), ROUNDINGS["cast"]):
        with pytest.raises(nf.InvalidTypeError, match="functionalize"):
            func.functionalize(f)(x)
    with pytest.raises(nf.InvalidTypeError, match=r"use torch\.func\.jacrev"):
        torch.autograd.functional.jacobian(lambda x: nf.linear(x, q), x, vectorize=True)


@pytest.mark.parametrize("has_gradients", [False, True])
def test_jit_trace_is_refused_and_leaves_no_mark(has_gradients):
    x, bias, q = torch.randn(6, 32), torch.randn(3, 8), nf.quantize(torch.randn(8, 32), "mxfp4")
    calls = [(products(name)[0], (x, bias)) for name in NAMES] + [(f, (x,)) for f in ROUNDINGS.values()]
    calls += [(nft.Linear(q), (x,)), (nft.Embedding(q), (torch.tensor([1]),))]
    calls += [(nft.TrainingLinear(32, 8, scheme="mxfp8"), (x,))]
    with torch.set_grad_enabled(has_gradients):
        for f, arguments in calls:
            expected = copy.deepcopy(f)(*arguments)
            with pytest.raises(nf.InvalidTypeError, match=r"torch\.jit\.trace would record"):
                torch.jit.trace(f, arguments)
            assert torch.equal(f(*arguments), expected)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_infinity_and_nan_stay_in_their_own_expert_s_gradients(is_compiled):
    w, bias = nf.quantize(torch.rand(3, 3, 32) + 1, "mxfp8"), torch.zeros(3, 3, requires_grad=True)
    x, gradient = torch.randn(10, 32, requires_grad=True), torch.ones(10, 3)
    gradient[0], gradient[1, 1], gradient[9] = torch.tensor([torch.inf, torch.inf, -torch.inf]), -torch.inf, torch.nan
    f = torch.compile(nf.grouped_linear, backend="aot_eager", fullgraph=True) if is_compiled else nf.grouped_linear
    f(x, w, torch.tensor([0, 3, 6, 9]), bias).backward(gradient)
    expected = torch.tensor([[torch.inf, torch.nan, -torch.inf], [3, 3, 3], [3, 3, 3]])
    torch.testing.assert_close(bias.grad, expected, equal_nan=True)
    assert x.grad[2:].isfinite().all()


def test_an_unused_slot_of_experts_adds_nothing_whatever_its_weight():
    stacks = {name: nf.quantize(torch.randn(2, 32, 32), "mxfp4") for name in ("up_proj", "down_proj")}
    experts, x = nft.Experts({name: nft.GroupedLinear(q) for name, q in stacks.items()}, torch.tanh), torch.randn(1, 32)
    share = torch.tensor([[1, torch.nan]], requires_grad=True)
    y = experts(x, torch.tensor([[1, 2]]), share)
    up, down = (nf.dequantize(each)[1] for each in stacks.values())
    close(y, (x @ up.T).tanh() @ down.T)
    y.backward(torch.full_like(y, torch.inf))
    assert share.grad[0, 1] == 0


def test_a_weight_that_is_overwritten_before_the_backward_pass_is_noticed():
    x, w = torch.randn(4, 8, requires_grad=True), torch.randn(3, 8).to(torch.float8_e4m3fn)
    y = nf.linear(x, w)
    w.zero_()
    with pytest.raises(nf.InvalidValueError, match="changed in place after the forward pass"):
        y.sum().backward()
