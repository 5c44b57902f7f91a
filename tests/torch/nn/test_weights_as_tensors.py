"""Models whose code uses `.weight` itself, against the same code on ordinary weights."""

import copy
import operator
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.checkpoints.pipeline.quantize import quantize_checkpoint


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class User(nn.Module):
    def __init__(self, use, scheme="nvfp4", **options):
        super().__init__()
        self.use, self.layer = use, nft.Linear(nf.quantize(torch.randn(32, 32), scheme, **options))

    def forward(self, x):
        return self.use(self.layer.weight, x)


READS = {
    "@": lambda w, x: w @ x + x @ w,
    "arithmetic": lambda w, x: (2 * w - x) / (w**2 + 1) + (-w) * w,
    "T": lambda w, x: x @ w.T + w.t() + w.transpose(0, 1),
    "data": lambda w, x: w.data.clone().add_(x),
    "to": lambda w, x: w.to(torch.float64).mul_(2) @ x.double() + w.half() + w.type(torch.bfloat16) + w.to(x.device),
    "index": lambda w, x: w[3] + w[:, -1] + w[torch.tensor([1, -2])] + next(iter(w)),
    "shape": lambda w, x: w.view(w.size(0), 2, -1).sum(1) * w.dim() * w.numel() * len(w),
    "functions": lambda w, x: torch.cat([w, torch.einsum("ij,jk->ik", w, x), functional.normalize(w), *w.chunk(2)]),
    "as the input": lambda w, x: functional.linear(w, x) + functional.linear(input=x, weight=w),
    "embedding": lambda w, x: functional.embedding(torch.tensor([3, 1]), w),
    "comparisons": lambda w, x: (w == 0) * 1 + (w != x) * 2 + (w > x) * 4,
    "copies": lambda w, x: copy.deepcopy(w.data).add_(x) + pickle.loads(pickle.dumps(w.T)).add_(x),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("name", READS)
def test_a_read_gives_the_values_and_changes_nothing(name, axis, mode):
    model, x = User(READS[name], axis=axis), torch.randn(32, 32)
    values = nf.dequantize(model.layer.weight.value)
    with mode():
        found = model(x)
    assert type(found) is torch.Tensor and model.layer.weight.dtype == torch.float32
    torch.testing.assert_close(found, READS[name](values, x))


@pytest.mark.parametrize("name", ["@", "T", "to"])
def test_a_read_compiles_and_passes_gradients(name):
    model, x = User(READS[name]), torch.randn(32, 32, requires_grad=True)
    torch.compiler.reset()
    results = torch.compile(model, backend="aot_eager")(x), READS[name](model.layer.weight.dequantize(), x)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in results))


def test_a_read_exports():
    model, x = User(lambda w, x: w @ x + x @ w.T), torch.randn(32, 32)
    values = model.layer.weight.dequantize()
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), values @ x + x @ values.T)


WRITES = {
    "method": lambda w, x: w.copy_(x),
    "by a tensor": lambda w, x: w.mul_(x),
    "+=": operator.iadd,
    "item": lambda w, x: operator.setitem(w, 0, 1),
    "data": lambda w, x: w.data.mul_(2),
    "set data": lambda w, x: setattr(w, "data", x),
    "view": lambda w, x: w.detach().T[1:].data.unbind()[0].zero_(),
    "item of data": lambda w, x: operator.setitem(w.data, 0, 1),
    "conversion that copies nothing": lambda w, x: w.float().clamp_(-1, 1),
    "out": lambda w, x: torch.add(x, x, out=w),
    "init": lambda w, x: nn.init.normal_(w),
    "foreach": lambda w, x: torch._foreach_mul_([w.data], 2),
    "max_norm": lambda w, x: functional.embedding(torch.tensor([1]), w, max_norm=1),
}


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode", "compile"])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_that_cannot_take_effect_is_refused(name, mode):
    model = User(WRITES[name])
    torch.compiler.reset()
    run = torch.compile(model, backend="eager") if mode == "compile" else getattr(torch, mode)()(model.__call__)
    with pytest.raises(nf.InvalidTypeError, match="cannot be changed in place"):
        run(torch.randn(32, 32))


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "mxfp8", "fp8_row", "fp8_block"])
def test_rescaling_takes_effect_in_that_module_alone(scheme):
    source, x = torch.randn(8, 32) * torch.arange(8)[:, None], torch.randn(2, 32)
    q = nf.quantize(source, scheme)
    layer, values = nft.Linear(q), nf.dequantize(q)
    layer(x)
    with torch.inference_mode():
        layer.weight.div_(8)
    torch.testing.assert_close(layer(x), x @ values.T / 8)
    layer.weight *= 8
    assert torch.equal(layer.weight.dequantize(), values) and torch.equal(nf.dequantize(q), values)
    if scheme.startswith("mx"):
        with pytest.raises(nf.InvalidValueError, match="cannot be multiplied by 3"):
            layer.weight.mul_(3)
    else:
        values = 3 * values
        layer.weight.mul_(3)
    torch.testing.assert_close(layer.weight.dequantize(), values)


def test_outside_a_forward_call_a_weight_converts_as_a_module_does():
    weight = User(None).layer.weight
    assert weight.half() is weight and weight.dtype == torch.float16 and weight.to("meta").is_meta


def test_the_weight_of_a_conv1d_is_not_read_transposed():
    layer = nft.Linear.from_module(transformers.pytorch_utils.Conv1D(32, 32), "mxfp4")
    with pytest.raises(nf.InvalidTypeError, match="packed transposed"):
        torch.ones(32) @ layer.weight


SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3}
JAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1}
MODELS = {
    "mamba": {"time_step_rank": 32},
    "falcon_mamba": {"time_step_rank": 32},
    "jamba": {**JAMBA, "mamba_dt_rank": 32, "num_attention_heads": 2, "num_key_value_heads": 2},
    "rwkv": {"rescale_every": 1},
}


def with_values_of(packed, model):
    for name, weight in packed.named_modules():
        if isinstance(weight, nft.PackedWeight):
            model.get_parameter(name).data = nf.dequantize(weight.value)
    return model


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "fp8_row"])
@pytest.mark.parametrize("kind", MODELS)
def test_a_model_that_uses_its_weights_itself(kind, scheme, tmp_path):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **MODELS[kind])
    config.use_mamba_kernels = False
    model, ids = transformers.AutoModelForCausalLM.from_config(config).eval(), torch.randint(96, (2, 7))
    model.save_pretrained(tmp_path / "plain")
    include = [] if kind == "rwkv" else ["dt_proj", "x_proj"]
    quantize_checkpoint(tmp_path / "plain", scheme, tmp_path / "packed", dialect="narrowfloat", include=include)
    nft.quantize_model(in_memory := copy.deepcopy(model), scheme, include=include)
    for packed in (
        in_memory,
        nft.from_pretrained(tmp_path / "packed"),
        nft.from_pretrained(tmp_path / "plain", scheme=scheme, include=include),
    ):
        twin = with_values_of(packed, copy.deepcopy(model))
        for is_training in (False, True, False):  # RWKV rescales its weights at each change
            found, expected = (each.train(is_training)(ids).logits for each in (packed, twin))
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def test_a_speech_model_loads_without_the_vector_that_masks_its_training_input(tmp_path):
    convolutions = {"conv_dim": (32, 32), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**SIZES, **convolutions, num_attention_heads=2))
    state = {name: each for name, each in model.state_dict().items() if "masked_spec_embed" not in name}
    model.save_pretrained(tmp_path / "plain", state_dict=state)
    quantize_checkpoint(tmp_path / "plain", "fp8_row", tmp_path / "packed", dialect="narrowfloat")
    packed, sound = nft.from_pretrained(tmp_path / "packed"), torch.randn(1, 800)
    torch.testing.assert_close(packed(sound).logits, with_values_of(packed, model.eval())(sound).logits)
    assert packed.train()(sound).logits.isfinite().all()
