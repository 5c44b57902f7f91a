"""`quantize_model(calibration=)`."""

import copy
from functools import partial

import pytest
import tiny_models
import torch
from torch import nn

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.torch.calibration.blocks import Blocks
from narrowfloat.torch.calibration.in_memory import calibrate_model
from narrowfloat.torch.calibration.layers import Weight
from narrowfloat.torch.calibration.probe import probe

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Block(nn.Module):
    def __init__(self, factor=1.0):
        super().__init__()
        self.norm, self.up, self.down, self.factor = nn.LayerNorm(64), nn.Linear(64, 96), nn.Linear(96, 64), factor

    def forward(self, x):
        return x + self.factor * self.down(torch.relu_(self.up(self.norm(x))))


class Looped(nn.Module):
    """It runs one block twice, has a layer outside its blocks, and never runs another."""

    def __init__(self):
        super().__init__()
        self.first, self.blocks, self.idle = nn.Linear(64, 64), nn.ModuleList([Block(), Block()]), nn.Linear(64, 64)

    def forward(self, x, gain=1.0):
        return {"result": self.blocks[0](self.blocks[1](self.blocks[0](self.first(gain * x))))}


def inputs(count, seed):
    mixing = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, 8, generator=generator) @ mixing + 0.1 * torch.randn(count, 64, generator=generator)


def tokens(count, seed):
    return torch.randint(3, tiny_models.VOCABULARY, (count, 32), generator=torch.Generator().manual_seed(seed))


def packed(model, scheme="nvfp4", **options):
    nft.quantize_model(model := copy.deepcopy(model), scheme, **options)
    return model.eval()


def weights(model):
    return {
        name: nf.dequantize(each.value) for name, each in model.named_modules() if isinstance(each, nft.PackedWeight)
    }


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "fp8_row"])
def test_any_model_comes_closer_on_new_inputs(scheme, device):
    model = nn.Sequential(nn.Linear(64, 64), Block(), nn.Dropout(0.5), Block(0.5)).to(device)
    calibrated = packed(model, scheme, calibration=iter(inputs(2048, 1).split(512)))
    x = inputs(256, 2).to(device)
    errors = [(each(x) - model.eval()(x)).square().sum() for each in (calibrated, packed(model, scheme))]
    assert errors[0] < 0.4 * errors[1]


@pytest.mark.parametrize("form", [lambda x: (x, 1.0), lambda x: {"x": x, "gain": 1.0}], ids=["tuple", "dict"])
def test_shared_idle_and_outer_layers(form):
    model, x = Looped(), inputs(256, 2)
    calibrated, nearest = packed(model, calibration=map(form, inputs(2048, 1).split(512))), packed(model)
    errors = [(each(x)["result"] - model(x)["result"]).square().sum() for each in (calibrated, nearest)]
    assert errors[0] < 0.5 * errors[1]
    same = [name for name, each in weights(nearest).items() if torch.equal(each, weights(calibrated)[name])]
    assert same == ["idle.weight"]


def test_a_subclass_of_linear_with_its_own_forward_is_not_fitted():
    class Grouped(nn.Linear):
        def forward(self, x):
            return torch.einsum("tgi,goi->tgo", x.unflatten(1, (2, -1)), self.weight.unflatten(0, (2, -1)))

    model = nn.Sequential(Grouped(32, 32), nn.Flatten(), nn.Linear(32, 32))
    requests = [Weight(f"{n}.weight", f"{n}.weight", partial(nf.quantize, model[n].weight, "nvfp4")) for n in (0, 2)]
    assert list(calibrate_model(model, requests, [inputs(256, 1)])) == ["2.weight"]


def test_an_input_that_is_changed_in_place_is_a_new_input():
    class Reusing(Looped):
        def forward(self, x):
            x += self.first(x)
            return self.idle(x.relu_())

    class Copying(Looped):
        def forward(self, x):
            return self.idle((x + self.first(x)).relu())

    models = Reusing(), Copying()
    models[1].load_state_dict(models[0].state_dict())
    found = [weights(packed(model, calibration=[inputs(512, 1)])) for model in models]
    assert torch.equal(found[0]["idle.weight"], found[1]["idle.weight"])


def test_inference_mode_changes_nothing():
    model, batches = nn.Sequential(nn.Linear(64, 64), Block()), [inputs(512, 1)]
    expected = weights(packed(model, calibration=batches))
    with torch.inference_mode():
        nft.quantize_model(model, "nvfp4", calibration=[batches[0].clone()])
    torch.testing.assert_close(weights(model), expected, rtol=0, atol=0)


def test_too_few_inputs_are_reported():
    with pytest.warns(UserWarning, match="3 layers, such as 0, got fewer than 32"):
        packed(nn.Sequential(nn.Linear(64, 64), Block()), calibration=[inputs(20, 1)])


def test_the_rest_of_the_model_is_as_it_was():
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), Block())
    model[2].norm.requires_grad_(False)
    nft.quantize_model(model, "nvfp4", exclude=["up"], calibration=[inputs(256, 1)])
    assert model.training and model[1].training and model[1].num_batches_tracked == 0 and torch.is_grad_enabled()
    assert model[2].up.weight.requires_grad and not model[2].norm.weight.requires_grad
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not any(
        "forward" in vars(each) or each._forward_hooks or each._forward_pre_hooks for each in model.modules()
    )


def test_padding_is_ignored():
    model, ids = tiny_models.build("llama", torch.float32), tokens(32, 1)
    mask = (torch.arange(32) < 16).long().expand(32, -1)
    first_layers = []
    for padding in (3, 4):
        batch = {"input_ids": ids.where(mask == 1, padding), "attention_mask": mask}
        first_layers.append(weights(packed(model, calibration=[batch], exclude=["self_attn"])))
    name = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(first_layers[0][name], first_layers[1][name])
    assert not torch.equal(first_layers[0][name], weights(packed(model, exclude=["self_attn"]))[name])


def test_a_rarely_routed_expert_is_rounded_to_nearest():
    model = tiny_models.build("gpt_oss", torch.float32)
    for layer in model.model.layers:
        layer.mlp.router.bias.data[:] = torch.tensor([0, 0, -0.6, -100])
    counts = []
    with model.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, args: counts.append(args[1].flatten())):
        model(tokens(16, 1))
    counts = counts[0].bincount(minlength=4)
    assert counts[3] == 0 < counts[2] < 64 < counts[1]
    calibrated, nearest = weights(packed(model, calibration=[tokens(16, 1)])), weights(packed(model))
    for name in (name for name in nearest if "layers.0.mlp.experts" in name):
        assert [torch.equal(*pair) for pair in zip(calibrated[name], nearest[name], strict=True)] == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("model_type", "changes", "expected"),
    [
        ("llama", {}, {"self_attn.o_proj": 1, "mlp.down_proj": 1}),
        ("granite", {"residual_multiplier": 0.22}, {"self_attn.o_proj": 0.22, "mlp.down_proj": 0.22}),
        ("gpt_neox", {}, {"attention.dense": 1, "mlp.dense_4h_to_h": 1}),
        ("gemma2", {}, {"post_attention_layernorm": 1, "post_feedforward_layernorm": 1}),
    ],
)
def test_the_residual_stream_is_found_without_knowing_the_family(model_type, changes, expected):
    model = tiny_models.build(model_type, torch.float32, **changes)
    blocks = Blocks(model)
    branches = probe(blocks, lambda: model(tokens(1, 0))).branches
    assert {name: branches[each] for name, each in blocks.modules[1].named_modules() if each in branches} == expected


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ([], "has no batches"),
        (inputs(64, 0), "calibration is a Tensor; pass a list"),
        ([(inputs(64, 0), torch.zeros(64))], "refuses calibration batch 0"),
        ([inputs(64, 0), inputs(64, 0)[:, :5]], "refuses calibration batch 1"),
        ([inputs(64, 0) * torch.nan], "the input of 0 holds NaN"),
        ([inputs(64, 0), inputs(64, 0) * torch.inf], "the input of 0 holds NaN"),
    ],
)
def test_bad_batches_leave_the_model_unchanged(calibration, message):
    model = nn.Sequential(nn.Linear(64, 64), Block())
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(nf.Error, match=message):
        nft.quantize_model(model, "nvfp4", calibration=calibration)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
