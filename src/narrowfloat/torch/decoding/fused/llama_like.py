"""Takes a Llama-like model apart into the weights and numbers that a fused step needs.

A fused step runs none of the model's own code, so the model is accepted only if every module is exactly the class that
its family's record names, with no hook or replaced method, and if its config sets nothing that is unknown here.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from narrowfloat import architectures
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.formats.schemes import Scheme
from narrowfloat.torch.decoding.declining import Declined, decline_hooks, decline_stray_settings
from narrowfloat.torch.nn.experts import Experts, GroupedLinear
from narrowfloat.torch.nn.modules import Embedding, Linear
from narrowfloat.torch.nn.packed_weight import PackedWeight
from narrowfloat.torch.packing import ExpertActivation
from narrowfloat.torch.transformers_internals import attention_implementation
from narrowfloat.torch_internals import child_modules

# The config fields whose effect is either read from the modules below, or is none when decoding.
_UNDERSTOOD_FIELDS = frozenset(
    """architectures attention_bias attention_dropout bos_token_id chunk_size_feed_forward decoder_sparse_step dtype
    eos_token_id head_dim hidden_act hidden_size id2label initializer_range intermediate_size label2id layer_types
    max_position_embeddings max_window_layers mlp_bias mlp_only_layers moe_intermediate_size norm_topk_prob
    num_attention_heads num_experts num_experts_per_tok num_hidden_layers num_key_value_heads num_local_experts
    output_hidden_states output_router_logits pad_token_id pretraining_tp problem_type qkv_bias return_dict rms_norm_eps
    rope_parameters router_aux_loss_coef router_jitter_noise shared_expert_intermediate_size sliding_window
    tie_word_embeddings transformers_version use_cache use_sliding_window vocab_size""".split()  # noqa: SIM905
)
_TRUSTED_PACKAGES = ("torch.", "transformers.", "kernels.", "narrowfloat.")  # transformers decorates with `kernels`
_FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # the others change their frequencies with the length
_STOCK_ATTENTION = ("eager", "sdpa", "flash_attention_2", "flash_attention_3", "flex_attention")
_DENSE_CLASSES = ("ForCausalLM", "Model", "DecoderLayer", "Attention", "MLP", "RMSNorm", "RotaryEmbedding")
_EXPERT_CLASSES = ("SparseMoeBlock", "TopKRouter", "Experts")


@dataclass(frozen=True)
class Projection:
    """A linear layer [out, in], or one for each expert [experts, out, in]."""

    weight: Quantized | Tensor
    bias: Tensor | None = None
    activations: str | Scheme | None = None  # what the layer allows its input to be rounded to


@dataclass(frozen=True)
class Norm:
    """An RMSNorm: `gain * x / sqrt(mean(x ** 2) + epsilon)`."""

    gain: Tensor
    epsilon: float


@dataclass(frozen=True)
class Attention:
    """Causal attention. If there are head norms, they come before the rotary embedding."""

    q: Projection
    k: Projection
    v: Projection
    o: Projection
    q_norm: Norm | None
    k_norm: Norm | None
    scaling: float
    window: int | None  # a token attends to this many tokens, itself included


@dataclass(frozen=True)
class Mlp:
    """`down(silu(gate(x)) * up(x))`."""

    gate: Projection
    up: Projection
    down: Projection


@dataclass(frozen=True)
class Mixture:
    """Experts, of which the `top_k` with the greatest softmax of the router's logits are summed by those weights."""

    router: Projection
    top_k: int
    normalizes: bool  # whether the chosen weights are divided by their sum
    gate_up: tuple[Projection, ...]  # the gate and the up projection, or one whose first half of rows is the gate
    down: Projection
    shared: Mlp | None  # an expert for every token, whose weight is `sigmoid(shared_gate(x))`
    shared_gate: Projection | None
    module: nn.Module  # the model's own, which runs prompts


@dataclass(frozen=True)
class Block:
    """`x += attention(attention_norm(x))`, and then `x += mlp(mlp_norm(x))`."""

    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Mlp | Mixture


@dataclass(frozen=True)
class LlamaLike:
    """A whole model. It shares the model's memory, and all of its float tensors are contiguous and of `dtype`."""

    embedding: nn.Module
    rotary_embedding: nn.Module
    blocks: tuple[Block, ...]
    norm: Norm
    head: Projection
    width: int
    n_heads: int
    n_kv_heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device

    def rotations(self, length: int) -> Tensor:
        """Returns [length, head_size] in float32: each position's cosines and then its sines, rounded to `dtype`.

        Value `i` of a head is rotated with value `i + head_size // 2`.
        """
        like = torch.empty(0, dtype=self.dtype, device=self.device)
        cosines, sines = self.rotary_embedding(like, torch.arange(length, device=self.device)[None])
        half = self.head_size // 2
        return torch.cat([cosines[0, :, :half], sines[0, :, :half]], -1).float()


def take_apart(model: Any) -> LlamaLike:
    """Raises `Declined` unless the model is a Llama-like one that is fully understood."""
    config = model.config
    prefix = architectures.find({"model_type": config.model_type}).llama_like_classes
    if prefix is None:
        raise Declined(f"{config.model_type} has no fused step")
    _check_modules(model, prefix)
    decline_hooks(model)
    _check_config(config)
    body = model.model
    reader = _Reader(config, body.norm.weight.dtype, body.norm.weight.device)
    blocks = tuple(map(reader.block, body.layers[: config.num_hidden_layers]))
    head_size, attention = body.layers[0].self_attn.head_dim, blocks[0].attention
    _expect(body.embed_tokens, "Embedding")
    reader.check_placement(body.embed_tokens.weight)
    if body.rotary_emb.rope_type not in _FIXED_ROPE_TYPES or 2 * len(body.rotary_emb.inv_freq) != head_size:
        raise Declined(f"its rotary embedding is {config.rope_parameters}")
    if len({_sizes(block.attention) for block in blocks}) > 1:
        raise Declined("its layers have different numbers of heads")
    return LlamaLike(
        body.embed_tokens,
        body.rotary_emb,
        blocks,
        reader.norm(body.norm),
        reader.projection(model.lm_head),
        width=attention.q.weight.shape[1],
        n_heads=attention.q.weight.shape[0] // head_size,
        n_kv_heads=attention.k.weight.shape[0] // head_size,
        head_size=head_size,
        dtype=reader.dtype,
        device=reader.device,
    )


def _sizes(attention: Attention) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(each.weight.shape) for each in (attention.q, attention.k, attention.v))


def _check_modules(model: nn.Module, prefix: str) -> None:
    from transformers.activations import ACT2CLS

    package = f"transformers.models.{model.config.model_type}."
    stock = {prefix + suffix for suffix in (*_DENSE_CLASSES, *_EXPERT_CLASSES)}
    common = {nn.Linear, nn.Embedding, nn.ModuleList, nn.SiLU, ACT2CLS["silu"]}
    common |= {Linear, Embedding, Experts, GroupedLinear, ExpertActivation, PackedWeight}
    for kind, name in {type(module): name for name, module in model.named_modules()}.items():
        if kind not in common and not (kind.__name__ in stock and kind.__module__.startswith(package)):
            raise Declined(f"{name or 'the model'} is a {kind.__name__}")
        forward = kind.forward
        while forward is not None:  # `functools.wraps` copies `__module__`, but not the globals
            if not getattr(forward, "__globals__", {}).get("__name__", "").startswith(_TRUSTED_PACKAGES):
                raise Declined(f"{kind.__name__}.forward has been replaced")
            forward = getattr(forward, "__wrapped__", None)


def _check_config(config: Any) -> None:
    decline_stray_settings(config)
    for field in dataclasses.fields(config):
        if field.name not in _UNDERSTOOD_FIELDS and (value := getattr(config, field.name)) != field.default:
            raise Declined(f"its config sets {field.name} to {value!r}")
    if (implementation := attention_implementation(config)) not in _STOCK_ATTENTION:
        raise Declined(f"its attention is {implementation!r}")


def _expect(module: nn.Module, *suffixes: str) -> None:
    """Checks a module's place. `_check_modules` has only checked that its class is one of the family's."""
    if not type(module).__name__.endswith(suffixes):
        raise Declined(f"it has a {type(module).__name__} in place of its {suffixes[0]}")


@dataclass(frozen=True)
class _Reader:
    config: Any
    dtype: torch.dtype
    device: torch.device

    def block(self, layer: Any) -> Block:
        _expect(layer, "DecoderLayer")
        mlp = self.mixture(layer.mlp) if hasattr(layer.mlp, "experts") else self.mlp(layer.mlp)
        attention = self.attention(layer.self_attn)
        return Block(self.norm(layer.input_layernorm), attention, self.norm(layer.post_attention_layernorm), mlp)

    def attention(self, module: Any) -> Attention:
        children, window = child_modules(module), getattr(self.config, "sliding_window", None)
        if layer_types := getattr(self.config, "layer_types", None):
            if (kind := layer_types[module.layer_idx]) not in ("full_attention", "sliding_attention"):
                raise Declined(f"it has a layer of {kind}")
            window = window if kind == "sliding_attention" else None
        if window is not None and window < 1:
            raise Declined(f"its sliding window is {window}")
        q, k, v, o = (self.projection(children[f"{name}_proj"]) for name in "qkvo")
        q_norm, k_norm = (self.norm(children[name]) if name in children else None for name in ("q_norm", "k_norm"))
        return Attention(q, k, v, o, q_norm, k_norm, float(module.scaling), window)

    def mlp(self, module: Any) -> Mlp:
        _expect(module.act_fn, "SiLU", "SiLUActivation")
        return Mlp(*(self.projection(child_modules(module)[f"{name}_proj"]) for name in ("gate", "up", "down")))

    def mixture(self, module: Any) -> Mixture:
        router, experts, has_shared = module.gate, module.experts, hasattr(module, "shared_expert")
        _expect(router, "TopKRouter")
        if isinstance(experts, Experts):
            _expect(experts.activation, "ExpertActivation")
            names = (*experts.input_projections, "down_proj")
            *gate_up, down = (self.projection(getattr(experts, name)) for name in names)
        else:
            *gate_up, down = (Projection(self.floats(each)) for each in (experts.gate_up_proj, experts.down_proj))
        return Mixture(
            Projection(self.weight(router.weight)),
            router.top_k,
            getattr(router, "norm_topk_prob", True),
            tuple(gate_up),
            down,
            self.mlp(module.shared_expert) if has_shared else None,
            self.projection(module.shared_expert_gate) if has_shared else None,
            module,
        )

    def norm(self, module: Any) -> Norm:
        _expect(module, "RMSNorm")
        return Norm(self.floats(module.weight), float(module.variance_epsilon))

    def projection(self, module: Any) -> Projection:
        _expect(module, "Linear")
        bias = module.bias
        return Projection(
            self.weight(module.weight), None if bias is None else self.floats(bias), vars(module).get("activations")
        )

    def weight(self, weight: PackedWeight | Tensor) -> Quantized | Tensor:
        if not isinstance(weight, PackedWeight):
            return self.floats(weight)
        value = weight.value
        self.check_placement(value.elements.data, has_dtype=False)
        return value

    def floats(self, tensor: Tensor) -> Tensor:
        self.check_placement(tensor)
        if type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_contiguous():
            raise Declined(f"it has a weight that is a {type(tensor).__name__}, or is not contiguous")
        return tensor

    def check_placement(self, tensor: Any, has_dtype: bool = True) -> None:
        if tensor.device != self.device:
            raise Declined(f"its weights are on both {self.device} and {tensor.device}")
        if has_dtype and tensor.dtype != self.dtype:
            raise Declined(f"its weights are both {self.dtype} and {tensor.dtype}")
