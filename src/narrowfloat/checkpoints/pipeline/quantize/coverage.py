"""Checks how much of a model is quantized, so that an output that is hardly smaller is not passed off as a success."""

from collections import Counter
from collections.abc import Iterator, Sequence

from narrowfloat.architectures import Role, names
from narrowfloat.checkpoints.containers.interface import FLOATS
from narrowfloat.checkpoints.layers import Layer
from narrowfloat.errors import CheckpointError, option
from narrowfloat.recipes import Plan
from narrowfloat.recipes.plan import EXCLUDED

NOT_A_MATRIX = "not a weight matrix"


def check(layers: Sequence[Layer], plan: Plan) -> None:
    """Refuses a plan in which the weights that cannot be quantized are most of the model, unless they are excluded.

    Embeddings and heads do not count against it, because they are kept on purpose and can be included.
    """
    unknown = [each for each in _weights(layers) if plan.kept.get(each.name) == NOT_A_MATRIX]
    if (surplus := 2 * _size(unknown) - _size(_weights(layers))) <= 0:
        return
    patterns, sizes = list[str](), Counter[str]()
    for layer in unknown:
        sizes[_ending(layer.name)] += layer.spec.size
    for pattern, size in sizes.most_common():
        if surplus > 0:
            is_exact = not any(names.matches(name, pattern) for name in plan.layers)
            found = (names.with_wildcards(each.name) for each in unknown if _ending(each.name) == pattern)
            patterns += [pattern] if is_exact else dict.fromkeys(found)
            surplus -= 2 * size
    largest = max(unknown, key=lambda each: each.spec.size)
    raise CheckpointError(
        f"quantize: {_size(unknown) / _size(_weights(layers)):.0%} of the weights would stay unquantized, because they "
        f"are neither linear layers nor known experts, such as {largest.name!r} of shape {largest.spec.shape}",
        f"pass {option('exclude', patterns)} to quantize only the rest",
    )


def notes(layers: Sequence[Layer], plan: Plan) -> Iterator[str]:
    """Says so if most values are kept, and which those are."""
    kept = [each for each in _weights(layers) if each.name in plan.kept]
    if 2 * _size(kept) <= (total := _size(_weights(layers))):
        return
    sizes = Counter[str]()
    for layer in kept:
        sizes[_kind(layer, plan.kept[layer.name])] += layer.spec.size
    shares = ", ".join(f"{size / total:.0%} in {kind}" for kind, size in sizes.most_common() if 100 * size >= total)
    yield f"Most of the weights are not quantized: {shares}."


def _kind(layer: Layer, reason: str) -> str:
    if reason == EXCLUDED:
        return "excluded layers"
    if layer.role in (Role.EMBEDDING, Role.HEAD):
        return f"embeddings and heads, which {option('include', ['PATTERN'])} adds"
    return "layers that are kept by default" if layer.is_matrix else "tensors that are not matrices"


def _weights(layers: Sequence[Layer]) -> list[Layer]:
    return [each for each in layers if len(each.spec.shape) > 1 and each.spec.dtype in FLOATS]


def _size(layers: Sequence[Layer]) -> int:
    return sum(each.spec.size for each in layers)


def _ending(name: str) -> str:
    return ".".join(names.with_wildcards(name).split(".")[-2:])
