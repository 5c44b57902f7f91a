"""A calibrator that runs no model. It "calibrates" a weight by negating it, which is easy to recognize."""

import zlib

import numpy as np

import narrowfloat as nf
from narrowfloat.checkpoints.pipeline.calibration import interface
from narrowfloat.checkpoints.pipeline.calibration.interface import CalibratedWeights, CalibrationReport, Divergence


def scale_for(name):
    """A static scale that bfloat16 holds exactly, and that is the same for fused projections."""
    return (4 + zlib.crc32(name.rsplit(".", 2)[0].encode()) % 4) / 1024


def negated(value):
    elements = nf.cast(-nf.dequantize(value.elements), value.scheme.element)
    return nf.Quantized(elements, value.scales, value.scheme, tensor_scale=value.tensor_scale)


class FakeCalibrator:
    """`opened` lists the settings of each run. Weights with `skipped` in their names get no file."""

    def __init__(self, monkeypatch):
        self.opened, self.requests, self.kl, self.skipped, self.sensitive = [], [], 0.1, "embed_tokens", "down_proj"
        self.after_saving = lambda: None
        monkeypatch.setattr(interface, "open_calibrator", self.open)

    def open(self, checkpoint, settings):
        self.checkpoint = checkpoint
        self.opened.append(settings)
        return self

    def unused(self, names):
        return {name for name in names if "vision" in name or "projector" in name}

    def sensitivities(self, options):
        def loss(name, nearest):
            error = nf.dequantize(nearest()) - self.checkpoint[name].astype(np.float32)
            return float(np.square(error).sum()) * (1000 if self.sensitive in name else 1)

        return {name: [loss(name, each) for each in roundings] for name, roundings in options.items()}

    def cache_scales(self):
        modules = [name.removesuffix(".k_proj.weight") for name in self.checkpoint if name.endswith(".k_proj.weight")]
        return {f"{module}.{kind}_scale": scale for module in modules for kind, scale in (("k", 2**-7), ("v", 2**-8))}

    def calibrate(self, requests):
        self.requests, settings = requests, self.opened[-1]
        values = {each.name: negated(each.nearest()) for each in requests if self.skipped not in each.name}
        nf.save(path := settings.folder / "weights.safetensors", values)
        for done in range(3) if settings.progress else ():
            settings.progress("fitting the weights", done, 2)
        self.after_saving()
        static = [each.name for each in requests if each.activations and interface.has_static_scale(each.activations)]
        report = CalibrationReport(Divergence(self.kl, 0.9), Divergence(0.2, 0.8), 4096, 0, 512)
        return CalibratedWeights(dict.fromkeys(values, path), {name: scale_for(name) for name in static}, report)
