"""Calibrates a model's layers in the order in which they run, using nothing but the model's own forward pass.

Each batch runs through the model once for each variant of the weights, as a coroutine that we call a stream. Hooks
pause a stream when it reaches a block that is not loaded or a layer that is not calibrated yet. Once all streams have
paused, the earliest such place is dealt with, and the streams that wait there go on. So each block is loaded once, no
layer runs twice, and whatever else a model passes between its blocks stays in its own local variables.
"""

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from narrowfloat.arrays.quantized import Quantized
from narrowfloat.ops.dequantize import dequantize
from narrowfloat.torch.calibration.blocks import Blocks, first_float, replaced_forward
from narrowfloat.torch.calibration.fitting import Batch, fit_experts, fit_linear_layers
from narrowfloat.torch.calibration.layers import SEPARATE_EXPERT, Layer, call_arguments, is_calibratable, run_experts
from narrowfloat.torch.calibration.probe import Wiring


class Variant(enum.Enum):
    ORIGINAL = enum.auto()
    CALIBRATED = enum.auto()
    NEAREST = enum.auto()


class Stream(greenlet):
    """One batch on its way through one variant of the model.

    Attributes:
        batch: the calibration batch's number, or None for a stream that calibration learns nothing from.
        mask: which of its tokens are not padding.
        place: the block or layer at which it is paused, with the `arguments` of that call.
        residual: the residual stream, as far as the current block has built it.
    """

    def __init__(
        self, run: Callable[[], object], variant: Variant, batch: int | None = None, mask: Tensor | None = None
    ) -> None:
        super().__init__(run)
        self.variant, self.batch, self.mask = variant, batch, mask
        self.place: nn.Module | Layer | None = None
        self.arguments: tuple[Tensor, ...] = ()
        self.residual: Tensor | None = None

    def pause(self, place: nn.Module | Layer, *arguments: Tensor) -> None:
        assert self.parent is not None
        self.place, self.arguments = place, arguments
        self.parent.switch()
        self.place, self.arguments = None, ()


class Fitted(NamedTuple):
    """A calibrated layer: its weights by name, and its `Layer.input_scales`."""

    weights: dict[str, Quantized]
    input_scales: dict[str, float]


class Results(Protocol):
    """Keeps the calibrated layers by name. A dict will do."""

    def get(self, name: str, /) -> Fitted | None: ...

    def __setitem__(self, name: str, fitted: Fitted, /) -> None: ...


class SequentialCalibration:
    """Calibrates `layers` into `results`, except those that are there already.

    Attributes:
        starved: the linear layers that kept their nearest rounding for lack of tokens.
    """

    def __init__(
        self, blocks: Blocks, layers: Sequence[Layer], wiring: Wiring, fishers: Mapping[str, Tensor], results: Results
    ) -> None:
        self.blocks, self.layers, self.wiring, self.fishers, self.results = blocks, layers, wiring, fishers, results
        self._pending = {layer for layer in layers if is_observable(blocks.model, layer, wiring)}
        self._in_blocks = {parameter for block in blocks.modules for parameter in block.parameters()}
        self.starved: list[str] = []
        self._block: nn.Module | None = None
        self._variants: dict[nn.Parameter, dict[Variant, Tensor]] = {}
        self._nearest: dict[str, Quantized] = {}

    @torch.no_grad()
    def run(self, streams: Sequence[Stream], progress: Callable[[int, int], None] = lambda done, total: None) -> None:
        """Runs the streams to their ends. Those of the calibration batches stop once every layer is calibrated."""
        self._kinds = {stream.variant for stream in streams}
        called = [block for block in self.blocks.modules if block in self.wiring.order]
        entered: set[nn.Module] = set()
        with self._hooks(), ExitStack() as stack:
            stack.callback(self._restore)
            for stream in streams:
                stack.callback(stream.throw)
            self._prepare([layer for layer in self.layers if layer.parameter(layer.weights[0]) not in self._in_blocks])
            self._resume(streams)
            while paused := [stream for stream in streams if not stream.dead]:
                place = min((stream.place for stream in paused), key=self._priority)
                waiting = [stream for stream in paused if stream.place is place]
                if isinstance(place, Layer):
                    self._calibrate(place, [stream for stream in waiting if stream.batch is not None])
                else:
                    progress(len(entered.intersection(called)), len(called))
                    entered.add(place)
                    self._enter(place)
                for stream in paused if not self._pending else ():
                    if stream.batch is not None:
                        stream.throw()
                self._resume(waiting)
        progress(len(called), len(called))

    def _priority(self, place: nn.Module | Layer | None) -> tuple[bool, float]:
        """All the layers at which streams wait come before any block, since entering one unloads the last."""
        module = place.module if isinstance(place, Layer) else place
        is_inside = isinstance(place, Layer) and place.parameter(place.weights[0]) in self._in_blocks
        return not is_inside, self.wiring.order.get(module, -1)

    def _resume(self, streams: Sequence[Stream]) -> None:
        for stream in streams:
            if not stream.dead:
                self._select(stream.variant)
                stream.switch()
        self._select(Variant.ORIGINAL)

    def _select(self, variant: Variant) -> None:
        for parameter, values in self._variants.items():
            parameter.data = values[variant]

    def _restore(self) -> None:
        self._select(Variant.ORIGINAL)
        self._variants.clear()
        self.blocks.unload()

    def _enter(self, block: nn.Module) -> None:
        self._variants = {key: values for key, values in self._variants.items() if key not in self._in_blocks}
        self.blocks.enter(block)
        self._block, inside = block, set(block.parameters())
        self._prepare([layer for layer in self.layers if layer.parameter(layer.weights[0]) in inside])

    def _prepare(self, layers: Sequence[Layer]) -> None:
        """Makes the variants of the layers' weights. Until a weight is calibrated, it is its nearest rounding."""
        for layer in layers:
            for weight in layer.weights:
                parameter = layer.parameter(weight)
                if parameter not in self._variants:
                    copies = {variant: parameter.data.clone() for variant in self._kinds - {Variant.ORIGINAL}}
                    self._variants[parameter] = {Variant.ORIGINAL: parameter.data, **copies}
                nearest = weight.nearest().to_torch().to(str(parameter.device))
                values = dequantize(nearest, parameter.dtype)
                for variant in self._kinds - {Variant.ORIGINAL}:
                    layer.view(weight, self._variants[parameter][variant]).copy_(values)
                if layer in self._pending:
                    self._nearest[weight.name] = nearest
            if fitted := self.results.get(layer.name):
                self._apply(layer, fitted)

    def _apply(self, layer: Layer, fitted: Fitted) -> None:
        for weight in layer.weights:
            values = self._variants[layer.parameter(weight)][Variant.CALIBRATED]
            layer.view(weight, values).copy_(
                dequantize(fitted.weights[weight.name].to(str(values.device)), values.dtype)
            )
            self._nearest.pop(weight.name, None)
        layer.input_scales = fitted.input_scales
        self._pending.discard(layer)

    def _calibrate(self, layer: Layer, streams: Sequence[Stream]) -> None:
        factor = self.wiring.branches.get(layer.module)
        # Modules that are one expert each get different tokens in the two models, wherever the routing differs.
        originals = {each.batch: each for each in streams if each.variant is Variant.ORIGINAL}
        batches = [
            _batch(stream, None if SEPARATE_EXPERT.search(layer.name) else originals.get(stream.batch))
            for stream in streams
            if stream.variant is Variant.CALIBRATED
        ]
        group = [layer, *self._readers_beside(layer)]
        if not layer.is_experts:
            weights = fit_linear_layers(group, batches, self._nearest, self.fishers, factor)
            if weights[layer.weights[0].name] is self._nearest[layer.weights[0].name]:
                self.starved += [each.name for each in group]
        else:
            weights = fit_experts(layer, batches, self._nearest) if batches else self._nearest
        for each in group:
            fitted = Fitted({weight.name: weights[weight.name] for weight in each.weights}, each.input_scales)
            self.results[each.name] = fitted
            self._apply(each, fitted)

    def _readers_beside(self, layer: Layer) -> list[Layer]:
        """Returns the other layers that can be fitted from this one's statistics, because they read the same input."""

        def key(each: Layer) -> object:
            is_alone = each.is_experts or each.module in self.wiring.branches or each.module not in self.wiring.readers
            return each if is_alone else (self.wiring.readers[each.module], each.activations("weight"))

        loaded = (each for each in self.layers if each in self._pending and each.weights[0].name in self._nearest)
        return [each for each in loaded if each is not layer and key(each) == key(layer)]

    @contextmanager
    def _hooks(self) -> Iterator[None]:
        with ExitStack() as stack:
            for block in self.blocks.modules:
                stack.enter_context(block.register_forward_pre_hook(self._before_block, with_kwargs=True))
            for module, factor in self.wiring.branches.items():
                stack.enter_context(module.register_forward_hook(partial(_add_to_residual, factor)))
            for layer in self._pending:
                stack.enter_context(replaced_forward(layer.module, partial(self._forward, layer, layer.module.forward)))
            yield

    def _before_block(self, block: nn.Module, args: Any, kwargs: Any) -> None:
        stream = _current_stream()
        stream.residual = None
        if block is not self._block:
            stream.pause(block)
        if stream.batch is not None:
            stream.residual = first_float(args, kwargs)

    def _forward(self, layer: Layer, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        stream, arguments = _current_stream(), call_arguments(layer.module, args, kwargs)
        is_original, factor = stream.variant is Variant.ORIGINAL, self.wiring.branches.get(layer.module)
        if layer.is_experts:
            if layer in self._pending:
                stream.pause(layer, *arguments[:3])
            return run_experts(layer.module, *arguments[:3], *([] if is_original else [layer.round_input]))
        x, *rest = arguments
        if not is_original:
            if layer in self._pending:
                stream.pause(layer, x)
            return forward(layer.round_input("weight", x), *rest)
        if layer not in self._pending:
            return forward(x, *rest)
        if factor is None or stream.residual is None:
            stream.pause(layer, x)
            return forward(x, *rest)
        output = forward(x, *rest)
        stream.pause(layer, x, stream.residual.add(output.reshape(stream.residual.shape), alpha=factor))
        return output


def is_observable(model: nn.Module, layer: Layer, wiring: Wiring) -> bool:
    """Returns whether the layer can be calibrated: it is called or is an expert, and no embedding shares it."""
    is_called = layer.module in wiring.order or bool(SEPARATE_EXPERT.search(layer.name))
    if not (is_called and is_calibratable(layer.module)):
        return False
    weight = layer.parameter(layer.weights[0])
    return not any(isinstance(each, nn.Embedding) and each.weight is weight for each in model.modules())


def _current_stream() -> Stream:
    stream = getcurrent()
    assert isinstance(stream, Stream)
    return stream


def _add_to_residual(factor: float, module: nn.Module, args: Any, output: Any) -> None:
    stream, y = _current_stream(), first_float(output)
    if stream.residual is not None and y is not None:
        stream.residual = stream.residual.add(y.reshape(stream.residual.shape), alpha=factor)


def _batch(calibrated: Stream, original: Stream | None) -> Batch:
    if original is None or original.arguments[0].shape != calibrated.arguments[0].shape:
        return Batch(calibrated.arguments, None, None, calibrated.mask)
    has_residuals = len(original.arguments) == 2 and calibrated.residual is not None
    residuals = (calibrated.residual, original.arguments[1]) if has_residuals else None
    return Batch(calibrated.arguments, original.arguments[0], residuals, calibrated.mask)
