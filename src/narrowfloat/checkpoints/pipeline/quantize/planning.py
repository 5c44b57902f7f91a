"""Plans a quantized checkpoint from the source's headers, and checks it against the dialect and the loaders."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from narrowfloat.architectures import Role
from narrowfloat.architectures.names import with_wildcards
from narrowfloat.architectures.roles import is_experts_parameter, sums_over_rows
from narrowfloat.checkpoints import stacks
from narrowfloat.checkpoints.containers.interface import FLOATS, TensorSpec
from narrowfloat.checkpoints.dialects import DIALECTS, splitting
from narrowfloat.checkpoints.dialects.encoder import Encoder
from narrowfloat.checkpoints.dialects.interface import OutputModel, OutputWeight, StaticScale
from narrowfloat.checkpoints.layers import Layer
from narrowfloat.checkpoints.loaders import LOADERS, OURS, LoaderError, Verdict, check, check_mix, targets
from narrowfloat.checkpoints.loaders.interface import Fault, Output, listed
from narrowfloat.checkpoints.loading import Checkpoint
from narrowfloat.checkpoints.pipeline import preparation
from narrowfloat.checkpoints.pipeline.calibration.interface import has_static_scale
from narrowfloat.checkpoints.pipeline.quantize import coverage
from narrowfloat.checkpoints.pipeline.quantize.request import Request
from narrowfloat.checkpoints.pipeline.quantizer import Quantizer
from narrowfloat.checkpoints.pipeline.steps import Quantize
from narrowfloat.errors import CheckpointError, option
from narrowfloat.formats.schemes import SCHEMES, Scheme
from narrowfloat.recipes import Candidate, LayerPlan, Plan, make_plan
from narrowfloat.recipes.plan import EXCLUDED

_SCALAR = TensorSpec("F32", ())


@dataclass(frozen=True)
class Job:
    """A request for one source, with what has been decided since. Its properties read only the headers.

    Attributes:
        overrides: the scheme of some weights, by name, whatever the recipe says. None keeps a weight unquantized.
        weight_only: the weights whose inputs are not quantized, whatever the recipe says.
        cache_scales: the names of the KV cache's scales. Until they are measured, they are guessed from the weights.
        notes: why some weights have another scheme than the recipe's.
    """

    checkpoint: Checkpoint
    layers: Sequence[Layer]
    request: Request
    overrides: Mapping[str, Scheme | None] = field(default_factory=dict)
    weight_only: Collection[str] = ()
    cache_scales: Sequence[str] | None = None
    notes: tuple[str, ...] = ()

    @cached_property
    def encoder(self) -> Encoder:
        loaders = targets(self.request.dialect, self.request.loaders)
        return preparation.make_encoder(DIALECTS[self.request.dialect].Encoder, self.checkpoint, loaders)

    @cached_property
    def is_transposed(self) -> dict[str, bool]:
        """Whether each stack of experts that can be quantized is (experts, in, out) in the source."""
        return stacks.orientations(self.checkpoint.entries, self.checkpoint.config)

    @cached_property
    def plan(self) -> Plan:
        encoder = self.encoder
        candidates = list(map(self._candidate, self.layers))
        plan = make_plan(self.request.recipe, candidates, encoder.ROLES, encoder.for_quantizing, self.overrides)
        if not plan.layers:
            raise _nothing_to_quantize(plan, encoder)
        coverage.check(self.layers, plan)
        changed = {name: replace(plan.layers[name], activations=None) for name in self.weight_only}
        return replace(plan, layers={**plan.layers, **changed})

    @cached_property
    def weights(self) -> dict[str, OutputWeight]:
        """The weights to write, by their names in the source."""
        entries = self.checkpoint.entries
        return {name: self._weight(layer, entries[name].shape) for name, layer in self.plan.layers.items()}

    @cached_property
    def static_scales(self) -> dict[str, StaticScale]:
        """The input scales by their weights' names in the source, and the KV cache's scales by their own names."""
        found = {
            name: StaticScale(f"{weight.module}.input_scale", _SCALAR, "multiplier", weight)
            for name, weight in self.weights.items()
            if weight.has_input_scale
        }
        if kv_cache := self.request.kv_cache:
            for name in self.cache_scales or _likely_cache_scales(self.layers):
                has_projection = f"{name.removesuffix('_scale')}_proj.weight" in self.checkpoint
                found[name] = StaticScale(name, _SCALAR, "multiplier", None, kv_cache, has_projection)
        return found

    @cached_property
    def model(self) -> OutputModel:
        placed = [scale for scale in self.static_scales.values() if splitting.stored_scales(self.encoder, scale)]
        reasons = self.plan.kept
        kept = [replace(each, may_round=reasons[each.name] != EXCLUDED) for each in self.layers if each.name in reasons]
        return OutputModel(list(self.weights.values()), kept, placed, self.request.kv_cache)

    @property
    def needs_calibration_file(self) -> bool:
        """Whether the dialect has no place for some of the activations' or the KV cache's schemes and scales."""
        return len(self.model.scales) < len(self.static_scales) or not self.encoder.records_calibration(self.model)

    @cached_property
    def verdict(self) -> Verdict:
        """The loaders' verdict. It raises `CheckpointError` if the dialect or the loaders refuse the output."""
        request, model = self.request, self.model
        for scheme in dict.fromkeys(self.plan.requested.values()):
            weights = [weight for name, weight in self.weights.items() if self.plan.requested[name] == scheme]
            _check_storable(request.dialect, self.encoder, scheme, weights, len(weights) == len(self.weights))
        if targets(request.dialect, request.loaders) != (OURS,) and self.needs_calibration_file:
            raise LoaderError(Fault(f"the {request.dialect} dialect cannot record {self._unrecorded()}"), ())
        verdict = check(Output(request.dialect, self.encoder, model), request.loaders)
        if request.recipe.layers or request.recipe.activations or self.overrides:
            check_mix(verdict, request.loaders)
        return verdict

    def accepting_loaders(self) -> tuple[str, ...] | None:
        """Returns the target loaders that load the output, or None if it would be refused."""
        try:
            self.encoder.documents(self.verdict.output.stored.model)
        except CheckpointError:
            return None
        return self.verdict.loaders

    def is_loaded_like(self, other: "Job") -> bool:
        """Returns whether the output is accepted, by every target loader that accepts `other`."""
        found = self.accepting_loaders()
        return found is not None and set(found) >= set(other.verdict.loaders)

    def n_bytes(self, name: str) -> int:
        """Returns the stored size of a weight with its scales."""
        return sum(spec.nbytes for spec in splitting.specs(self.encoder, self.weights[name]).values())

    @property
    def n_values(self) -> int:
        return sum(self.checkpoint.entries[name].size for name in self.weights)

    @property
    def bits(self) -> float:
        """The average bits for each quantized value, scales included."""
        return 8 * sum(map(self.n_bytes, self.weights)) / self.n_values

    def quantize_steps(self, device: str, weights: Mapping[str, OutputWeight] | None = None) -> Iterator[Quantize]:
        """Yields a step that rounds to nearest for each group of weights that share a tensor scale."""
        loaders = [LOADERS[name] for name in targets(self.request.dialect, self.request.loaders) if name != OURS]
        groups: dict[object, list[LayerPlan]] = {}
        for planned in self.plan.groups():
            key, weight = planned[0].group, self.weights[planned[0].name]
            if any(loader.wants_fused_scale(self.request.dialect, self.encoder, weight) for loader in loaders):
                key = self.encoder.architecture.fused_group(weight.module), weight.scheme
            groups.setdefault(key, []).extend(planned)
        for group in groups.values():
            names, quantizer = [layer.name for layer in group], Quantizer(group[0].scale_rule, device)
            entries = [self.checkpoint.entries[name] for name in names]
            transposed = self.is_transposed.get(names[0], False) and self.weights[names[0]].axis == -1
            yield Quantize([(weights or self.weights)[name] for name in names], entries, names, quantizer, transposed)

    def _candidate(self, layer: Layer) -> Candidate:
        name, spec, role, encoder = layer.name, layer.spec, layer.role, self.encoder
        if not layer.is_matrix:
            is_known = name in self.is_transposed or (role is Role.STACKED_EXPERTS and len(spec.shape) == 2)
            is_usable = is_known and spec.size and spec.dtype in FLOATS
            return Candidate(name, role, encoder.architecture, obstacle=None if is_usable else coverage.NOT_A_MATRIX)
        out_features, in_features = spec.shape[:: -1 if role is Role.CONV1D else 1]
        caution = encoder.why_kept(OutputWeight(name, spec.shape, self.request.recipe.scheme, role))
        return Candidate(name, role, encoder.architecture, in_features, out_features=out_features, caution=caution)

    def _weight(self, layer: LayerPlan, shape: tuple[int, ...]) -> OutputWeight:
        name, axis = layer.name, -2 if sums_over_rows(layer.name, layer.role) else -1
        if self.is_transposed.get(name):
            if (
                self.encoder.expert_layout
                or stacks.is_always_transposed(self.encoder.config)
                or f"{name}_bias" in self.checkpoint
            ):
                shape = (shape[0], shape[2], shape[1])
            else:  # a reader would not know to transpose it back
                axis = -2
        name += ".weight" * (axis == -1 and is_experts_parameter(name))
        inputs = layer.activations if isinstance(layer.activations, Scheme) else None
        is_static = inputs is not None and has_static_scale(inputs)
        weight = OutputWeight(
            name, shape, layer.scheme, layer.role, axis, activations=inputs, has_input_scale=is_static
        )
        return preparation.to_be_quantized(self.encoder, weight)

    def _unrecorded(self) -> str:
        without_cache = replace(self, request=replace(self.request, kv_cache=None))
        if not without_cache.needs_calibration_file:
            return "the scales of an FP8 KV cache"
        inputs = {name: weight.activations for name, weight in self.weights.items() if weight.activations}
        pairs = (f"{scheme} activations with {self.plan.requested[name]} weights" for name, scheme in inputs.items())
        return " and ".join(dict.fromkeys(pairs))


def patterns_for(layers: Sequence[OutputWeight | Layer]) -> list[str]:
    """Returns globs for these layers in every block."""
    names = (getattr(each, "stack", None) or each.name for each in layers)
    return list(dict.fromkeys(with_wildcards(name.removesuffix(".weight")) for name in names))


def _likely_cache_scales(layers: Sequence[Layer]) -> list[str]:
    modules = [layer.module.removesuffix(".k_proj") for layer in layers if layer.module.endswith(".k_proj")]
    return [f"{module}.{kind}_scale" for module in modules or ["attention"] for kind in "kv"]


def _nothing_to_quantize(plan: Plan, encoder: Encoder) -> CheckpointError:
    if EXCLUDED in plan.kept.values():
        return CheckpointError("nothing to quantize: every layer is excluded", "exclude fewer")
    if Role.LINEAR not in encoder.ROLES:
        return CheckpointError(
            "nothing to quantize: this dialect is for experts that are stacked as gpt-oss's are", "choose another"
        )
    return CheckpointError(
        f"nothing to quantize: none of the {len(plan.kept)} tensors is a linear layer's weight, a float matrix named "
        "'<module>.weight'",
        f"add an embedding, router or head with {option('include', ['PATTERN'])}",
    )


def _check_storable(dialect: str, encoder: Encoder, scheme: Scheme, weights: list[OutputWeight], are_all: bool) -> None:
    """Refuses weights that the dialect cannot store in `scheme`. If `are_all`, the model has no others."""

    def refused(candidate: Scheme) -> Iterator[OutputWeight]:
        stored = encoder.for_quantizing(candidate)
        return (
            each for each in weights if stored not in preparation.schemes_for(encoder, replace(each, scheme=stored))
        )

    if not (unfit := list(refused(scheme))):
        return
    our_dialect = f"pass {option('dialect', 'narrowfloat')}"
    if unfit[0].role is Role.CONV1D:
        raise CheckpointError(
            f"loaders of {dialect} would not scale {listed(unfit)}, stored (in, out) like GPT-2's Conv1D",
            f"{our_dialect}, or for fp8_block {option('dialect', 'fp8')} with {option('loaders', ['transformers'])}",
        )
    fitting = [name for name, other in SCHEMES.items() if next(refused(other), None) is None]
    remedies = [f"choose from {', '.join(fitting)}"] if fitting else []
    if len(patterns := patterns_for(unfit)) <= 3 and not (are_all and unfit == weights):
        remedies.append(f"pass {option('exclude', patterns)}")
    raise CheckpointError(
        f"{dialect} has no {scheme} for {unfit[0].name!r}, of shape {unfit[0].shape}"
        + f", and {len(unfit) - 1} more" * (len(unfit) > 1),
        ", or ".join([*remedies, our_dialect]),
    )
