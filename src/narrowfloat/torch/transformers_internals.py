"""Every use of transformers' private names, so that an upgrade can break only this file.

Importing it does not import transformers.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from torch import Tensor, nn


def is_model(module: nn.Module) -> bool:
    """Returns whether the module is a `PreTrainedModel`."""
    return hasattr(module, "all_tied_weights_keys")


def has_accelerate_hook(module: nn.Module) -> bool:
    return hasattr(module, "_hf_hook")


def is_output_recorder(hook: object) -> bool:
    """Returns whether transformers has left this hook on a model to collect hidden states. It changes nothing."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def attention_implementation(config: Any) -> str | None:
    name: str | None = config._attn_implementation
    return name


def supports_static_cache(model: Any) -> bool:
    """Returns whether transformers promises that the model is right on a cache that is longer than its text."""
    return bool(model._can_compile_fullgraph)


def is_routed_experts(module: nn.Module) -> bool:
    """Returns whether the module holds experts that can be packed, and is called with tokens and their routing."""
    return bool(expert_weight_names(module)) and not is_dense_experts(module)


def is_dense_experts(module: nn.Module) -> bool:
    """Returns whether the module holds Llama 4's experts, each of which is given every token."""
    return type(module).__name__ == "Llama4TextExperts" and type(module).__module__.startswith("transformers.")


def expert_weight_names(module: nn.Module) -> tuple[str, ...]:
    """Returns the names of the two stacked weights, if the module holds experts that `nft.Experts` can replace."""
    if not (
        is_dense_experts(module) or all(hasattr(module, name) for name in ("_apply_gate", "has_gate", "is_transposed"))
    ):
        return ()
    names = ("gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj")
    found = {name.removesuffix("_bias") for name, _ in module.named_parameters()}
    return names if found == set(names) and not getattr(module, "has_post_expert_norm", False) else ()


def has_transposed_weights(experts: nn.Module) -> bool:
    """Returns whether a module of experts holds its weights as (experts, in, out)."""
    return is_dense_experts(experts) or bool(experts.is_transposed)


def apply_expert_activation(experts: nn.Module, x: Tensor) -> Tensor:
    if is_dense_experts(experts):
        gate, up = x.chunk(2, -1)
        return up * experts.act_fn(gate)
    return experts._apply_gate(x) if experts.has_gate else experts.act_fn(x)


def float32_patterns(model: Any, dtype: Any) -> list[str]:
    """Returns regular expressions for the parameters that stay in float32 when the model is loaded in `dtype`."""
    return [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]


def decode_special_floats(config: Mapping[str, Any]) -> Any:
    """Restores the infinities and NaNs that transformers writes to config.json as tagged objects."""
    from transformers import PreTrainedConfig

    return PreTrainedConfig._decode_special_floats(config)


def resolve_auto_class(model_class: Any, config: Any) -> Any:
    """Returns the class that an Auto class would build for `config`, or None. Any other class is returned as it is."""
    from transformers.models.auto.auto_factory import _get_model_class

    if (classes := getattr(model_class, "_model_mapping", None)) is None:
        return model_class
    return _get_model_class(config, classes) if type(config) in classes else None


class WeightConversions:
    """transformers' rules for renaming, joining and splitting tensors between a checkpoint and a model."""

    def __init__(self, rules: Sequence[Any], is_reversed: bool) -> None:
        from transformers import core_model_loading

        self._core, self._rules, self._is_reversed = core_model_loading, rules, is_reversed
        self._renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]

    @classmethod
    def for_loading(cls, model: Any) -> Self:
        from transformers.conversion_mapping import get_model_conversion_mapping

        return cls(get_model_conversion_mapping(model), is_reversed=False)

    @classmethod
    def for_saving(cls, model: Any) -> Self:
        """Returns the reverse of the rules that loaded the model, or of its family's if it was not loaded."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import PrefixChange

        if (rules := getattr(model, "_weight_conversions", None)) is None:
            rules = get_model_conversion_mapping(model, add_legacy=False)
            rules = [rule for rule in rules if not isinstance(rule, PrefixChange)]
        return cls([rule.reverse_transform() for rule in reversed(rules)], is_reversed=True)

    def rename(
        self, name: str, prefix: str | None = None, state: Mapping[str, Tensor] | None = None
    ) -> tuple[str, str | None]:
        """Returns the new name, and the pattern that matched if the tensor's values are converted too.

        The base model's `prefix` is added or removed if that gives a name in `state`.
        """
        rules = self._renamings, self._converters
        renamed, pattern = self._core.rename_source_key(name, *rules, prefix, state, reverse=self._is_reversed)
        return renamed, pattern

    def expert_patterns(self, pattern: str) -> list[str]:
        """Returns the patterns of one expert's tensors in the checkpoint, if the rule for `pattern` only stacks them.

        There are two if it also concatenates gate and up projections, and none if it does anything else.
        """
        rule = next(rule for rule in self._converters if pattern in rule.source_patterns)
        operations, patterns = rule.operations, rule.source_patterns
        if self._is_reversed:
            operations, patterns = [each.reverse_op for each in reversed(operations)], rule.target_patterns
        found = [(type(each), getattr(each, "dim", None)) for each in operations]
        stacking = [(self._core.MergeModulelist, 0), (self._core.Concatenate, 1)]
        return list(patterns) if len(patterns) <= 2 and found == stacking[: len(patterns)] else []

    def only_transposes(self, pattern: str) -> bool:
        rule = next(rule for rule in self._converters if pattern in rule.source_patterns)
        return all(type(each) is self._core.Transpose for each in rule.operations)

    def record_in(self, model: Any) -> None:
        """Tells the model which rules have matched a name, so that saving reverses only those."""
        model._weight_conversions = [rule for rule in self._rules if rule.was_used()]


def revert_conversions(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the model's tensors as its checkpoint would name and arrange them."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, state))


def tied_weights(module: nn.Module) -> dict[str, str]:
    """Maps the name of each tied weight to the weight that it is tied to. Only a `PreTrainedModel` has any."""
    return dict(getattr(module, "all_tied_weights_keys", {}))


def set_tied_weights(model: Any, ties: Mapping[str, str]) -> None:
    model.all_tied_weights_keys, model._tied_weights_keys = dict(ties), dict(ties)


def is_ignored_on_save(model: Any, name: str) -> bool:
    return name in (model._keys_to_ignore_on_save or ())


def has_peft_adapter(model: Any) -> bool:
    """Returns whether an adapter was added through transformers' own PEFT integration."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def commit_hash(config: Any) -> str | None:
    """Returns the hub commit that the config was loaded from, if transformers recorded it."""
    return getattr(config, "_commit_hash", None)
