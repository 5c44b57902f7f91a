"""Each private name of torch that we use still exists, and still means what we take it to mean."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import narrowfloat as nf
from narrowfloat import torch_internals as internals

X = torch.arange(6.0).reshape(2, 3)


def test_modes_are_told_apart():
    assert internals.torch_mode("f", X) is None and not internals.may_intercept()
    with FlopCounterMode(display=False):
        assert internals.torch_mode("f", X) == "traced" and internals.may_intercept()
        assert internals.torch_mode("f", X, nf.cast([1.0], "e4m3fn")) is None
    with forward_ad.dual_level():
        assert internals.torch_mode("f", X) == "transformed" and internals.is_forward_ad_enabled()
        with internals.transforms_suspended():
            assert internals.has_dual_level() and not internals.is_forward_ad_enabled()


def test_dynamo_runs_constant_functions_and_leaves_eager_ones_alone():
    constant = internals.dynamo_constant(lambda: internals.is_compiling())

    def function(x):
        return x + 1, internals.torch_mode("f", x), constant(), internals.run_eagerly(internals.is_compiling)

    assert torch.compile(function, backend="eager")(X)[1:] == ("traced", False, False)


def test_wrappers_are_seen_through():
    def loss(x):
        assert internals.are_transforms_active() and not internals.is_batched(x)
        assert internals.unwrap("f", x).data_ptr() == internals.wrapper_chain(x)[-1].data_ptr() == X.data_ptr()
        return x.sum()

    torch.func.grad(loss)(X)
    assert torch.vmap(lambda x: x * internals.is_batched(x))(X).equal(X)
    with pytest.raises(nf.InvalidTypeError, match="cannot batch"):
        torch.vmap(lambda x: internals.unwrap("f", x))(X)
    with pytest.raises(nf.InvalidTypeError, match="functionalize"):
        torch.func.functionalize(lambda x: internals.refuse_functionalize("f"))(X)


def test_lazy_zeros_get_memory():
    assert internals.readable("f", torch._efficientzerotensor(3)).data_ptr()


def test_views_and_writes_are_noticed():
    x = X.clone()
    view = internals.tensor_at(x.data_ptr(), x.device, x.dtype, (3, 2), (1, 3))
    before = internals.versions([x])
    assert view.equal(x.add_(1).T) and internals.versions([x]) != before
    assert internals.is_view(x.T) and not internals.is_view(x)


@pytest.mark.gpu
def test_the_current_device_is_torch_s():
    assert torch.cuda.current_device() == internals.current_cuda_device()
    assert torch.cuda.current_stream(0).cuda_stream == internals.current_cuda_stream(0)
    fresh = internals.empty_strided_cuda()((2, 3), (1, 2), torch.half)
    assert (fresh.is_cuda, fresh.shape, fresh.stride(), fresh.dtype) == (True, (2, 3), (1, 2), torch.half)


def test_shared_memory_is_noticed():
    x = torch.ones(4)
    assert not internals.is_storage_shared(x) and not internals.shares_memory(x, x.clone())
    view = x[1:]
    assert internals.is_storage_shared(x) and internals.shares_memory(x, view)


def test_a_disabled_function_is_not_compiled():
    disabled = internals.disable_dynamo(lambda: internals.is_compiling())
    assert torch.compile(lambda x: (x + 1, disabled()), backend="eager")(X)[1] is False


def test_subclasses_and_trees():
    class Subclass(torch.Tensor):
        pass

    x = X.as_subclass(Subclass)
    with internals.subclass_overrides_disabled():
        assert type(x + 1) is torch.Tensor
    assert internals.tree_map_only(int, str, ([1, 2.0], {"a": 3})) == (["1", 2.0], {"a": "3"})


def test_a_modules_children_and_hooks():
    model = torch.nn.Sequential(child := torch.nn.ReLU(), child)
    assert internals.child_modules(model) == {"0": child, "1": child} and not internals.has_hooks(model)
    internals.set_child_modules(model, {"0": child})
    model.register_forward_hook(print)
    assert len(model) == 1 and internals.has_hooks(model)


def test_an_export_finds_the_real_tensor_behind_a_buffer():
    class Probe(torch.nn.Module):
        def forward(self, x):
            seen.extend([internals.is_exporting(), *(internals.real_view(each, torch.int32) for each in (self.b, -x))])
            return x + self.b

    probe, seen = Probe(), []
    probe.register_buffer("b", X)
    torch.export.export(probe, (X + 1,))
    assert seen[0] and not internals.is_exporting()
    assert torch.equal(seen[1], X.view(torch.int32)) and seen[2] is None
