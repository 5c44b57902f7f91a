"""Registers `Array` and `Quantized` as pytrees of JAX and torch, and supports `pickle` and `copy`.

A tree function may replace a leaf with anything: a tracer, a shape, an array of another dtype. So a node accepts its
leaves unchecked. It compares a leaf with the original's shape and dtype only when that leaf is read.

`jax.vmap` and `jax.lax.scan` add or remove leading axes. A node follows that if it is certain what happened. It still
flattens to its old structure, so that a stack and its samples can go into one tree function.
"""

import dataclasses
import importlib
import math
import sys
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from narrowfloat import torch_internals
from narrowfloat.arrays import frameworks
from narrowfloat.errors import InvalidValueError
from narrowfloat.formats.dtypes import ALL_DTYPES, DType
from narrowfloat.formats.layouts import Tiling
from narrowfloat.formats.schemes import Scheme
from narrowfloat.formats.transforms import Hadamard

LeafSpec = tuple[tuple[int, ...], str] | None  # a leaf's shape and dtype; None for a child that is not an array
Context = tuple[tuple[Any, ...], tuple[tuple[str, LeafSpec], ...]]  # the static values, and each child's name and spec


class Node:
    """The base of a frozen dataclass whose fields are pytree children and static values."""

    _CHILDREN: ClassVar[tuple[str, ...]]
    _STATIC: ClassVar[tuple[str, ...]]

    def _to_leaf(self, value: Any) -> Any:
        return value

    def _from_leaf(self, leaf: Any) -> Any:
        return leaf

    def _flatten(self) -> tuple[list[Any], Context]:
        children, specs = [], []
        for name in self._CHILDREN:
            if name in self.__dict__.get("_leaves", ()):
                child, spec = self.__dict__["_leaves"][name]
            elif getattr(self, name) is None:  # torch would count it as a leaf
                continue
            else:
                child = self._to_leaf(getattr(self, name))
                spec = _leaf_spec(child)
            children.append(child)
            specs.append((name, spec))
        return children, self.__dict__.get("_context") or (
            tuple(getattr(self, name) for name in self._STATIC),
            tuple(specs),
        )

    @classmethod
    def _unflatten(cls, context: Context, children: Iterable[Any]) -> Self:
        node = object.__new__(cls)
        leaves = {name: (child, spec) for child, (name, spec) in zip(children, context[1], strict=True)}
        node.__dict__.update(zip(cls._STATIC, context[0], strict=True), _leaves=leaves)
        node.__dict__.update({name: None for name in cls._CHILDREN if name not in leaves})
        return node

    def _read_leaf(self, name: str) -> Any:
        return self.__dict__.setdefault(name, self._from_leaf(self._peek(name)))

    def _peek(self, name: str) -> Any:
        """Returns a child, or the leaf that stands for it if that has not been read yet."""
        if name in self.__dict__:
            return self.__dict__[name]
        leaves = self.__dict__.get("_leaves", ())
        if name not in leaves:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}", name=name, obj=self)
        leaf, spec = leaves[name]
        if _leaf_spec(leaf) != spec:
            raise InvalidValueError(
                f"{type(self).__name__}: a tree function turned the leaf {name!r} from {spec} into "
                f"{_leaf_spec(leaf) or type(leaf).__name__}",
                "keep its shape and dtype, or read it with tree_leaves. If jax.vmap made it, pass it to vmap again "
                "or index it with jax.tree.map",
            )
        return leaf

    if not TYPE_CHECKING:  # a type checker would take any attribute to exist
        __getattr__ = _read_leaf

    def __copy__(self) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        children = {name: _without_base(getattr(self, name)) for name in self._CHILDREN}
        return {name: value for name, value in self.__dict__.items() if name not in ("_leaves", "_context")} | children

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        register_pytrees()


class AxesChange(NamedTuple):
    """The leading axes that a leaf has lost, or else gained."""

    lost: tuple[int, ...]
    gained: tuple[int, ...]

    def apply(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.gained + shape[len(self.lost) :]


def axes_change(leaf: Any, spec: LeafSpec) -> AxesChange | None:
    """Returns the change if a leaf of NumPy or JAX differs from its spec by leading axes, and by nothing else."""
    if spec is None or frameworks.name_of(leaf) == "torch" or getattr(leaf, "ndim", len(spec[0])) == len(spec[0]):
        return None
    if (found := _leaf_spec(leaf)) is None or found[1] != spec[1]:
        return None
    old, new = spec[0], found[0]
    change = AxesChange(old[: max(len(old) - len(new), 0)], new[: max(len(new) - len(old), 0)])
    return change if change.apply(old) == new else None


def is_ambiguous(shape: tuple[int, ...], change: AxesChange, n_fixed: int) -> bool:
    """Returns whether the same shapes could come from a change among the last `n_fixed` axes, as with `in_axes=-1`."""
    short, long = sorted((shape, change.apply(shape)), key=len)
    if len(short) < n_fixed:
        return True
    others = iter(long[: len(long) - n_fixed])
    may_fit = all(length in others for length in short[: len(short) - n_fixed + 1])
    return bool(n_fixed) and may_fit and math.prod(change.lost + change.gained) > 1


def fill(record: Any, fields: dict[str, Any]) -> None:
    """Sets the fields of a new frozen dataclass. Under Dynamo it sets them one by one, which can be traced."""
    if torch_internals.has_torch() and torch_internals.torch.compiler.is_dynamo_compiling():
        for name, value in fields.items():
            object.__setattr__(record, name, value)
    else:
        record.__dict__.update(fields)
        register_pytrees()


def register_pytrees() -> None:
    """Registers `Array` and `Quantized` as pytrees of JAX and of torch, whichever have been imported.

    Importing narrowfloat does this, and so does making any `Array` or `Quantized`. Call it yourself only if you import
    the framework later, and then pass it values that you made earlier.
    """
    for package in _unregistered:
        if package in sys.modules:
            _register(package)


def _register(package: str) -> None:
    global _unregistered
    module, register = _FRAMEWORKS[package]
    if sys.modules[package] is None:  # its import has been blocked
        return
    tree_util = importlib.import_module(module)
    with _lock:
        if package in _unregistered:
            for cls in Node.__subclasses__():
                register(tree_util, cls)
            _unregistered = tuple(other for other in _unregistered if other != package)


def _register_with_jax(tree_util: Any, cls: type[Node]) -> None:
    tree_util.register_pytree_with_keys(cls, partial(_with_keys, tree_util.GetAttrKey), cls._unflatten, cls._flatten)


def _register_with_torch(tree_util: Any, cls: type[Node]) -> None:
    tree_util.register_pytree_node(
        cls,
        cls._flatten,
        lambda children, context: cls._unflatten(context, children),
        serialized_type_name=f"narrowfloat.{cls.__name__}",
        to_dumpable_context=_to_json,
        from_dumpable_context=_from_json,
        flatten_with_keys_fn=partial(_with_keys, tree_util.GetAttrKey),
    )


_FRAMEWORKS: dict[str, tuple[str, Callable[[Any, type[Node]], None]]] = {
    "jax": ("jax.tree_util", _register_with_jax),
    "torch": ("torch.utils._pytree", _register_with_torch),
}
_unregistered = tuple(_FRAMEWORKS)
_lock = threading.Lock()
_RECORDS: dict[str, Any] = {cls.__name__: cls for cls in (Scheme, Tiling, Hadamard)}


def _with_keys(key: Callable[[str], Any], node: Node) -> tuple[list[tuple[Any, Any]], Context]:
    children, context = node._flatten()
    return [(key(name), child) for (name, _), child in zip(context[1], children, strict=True)], context


def _leaf_spec(child: Any) -> LeafSpec:
    if isinstance(child, Node) or not (hasattr(child, "shape") and hasattr(child, "dtype")):
        return None
    return tuple(child.shape), frameworks.dtype_name(child)


def _without_base(child: Any) -> Any:
    """Copies a torch view, which would otherwise be pickled with the whole storage of its base."""
    if hasattr(type(child), "untyped_storage") and child.untyped_storage().nbytes() > child.nbytes:
        return child.clone()
    return child


def _to_json(value: Any) -> Any:
    if isinstance(value, DType):
        return {"DType": value.name}
    if dataclasses.is_dataclass(value):
        return {type(value).__name__: {f.name: _to_json(getattr(value, f.name)) for f in dataclasses.fields(value)}}
    return list(map(_to_json, value)) if isinstance(value, tuple) else value


def _from_json(value: Any) -> Any:
    if not isinstance(value, dict):
        return tuple(map(_from_json, value)) if isinstance(value, list) else value
    ((kind, fields),) = value.items()
    return ALL_DTYPES[fields] if kind == "DType" else _RECORDS[kind](**{k: _from_json(v) for k, v in fields.items()})
