"""Acme's MXFP4: `<module>.codes` has two elements in a byte, and `<module>.exponents` an E8M0 byte for each block."""

from narrowfloat.checkpoints.dialects import encoder, parts
from narrowfloat.checkpoints.dialects.interface import Reading
from narrowfloat.formats.schemes import mxfp4


def recognizes(source):
    return parts.quantization_config(source).get("quant_method") == "acme"


def lacks(source):
    return "a config whose quant_method is acme" if any(parts.modules_with(source, ".exponents")) else None


def read(source):
    modules = dict.fromkeys([*parts.modules_with(source, ".codes"), *parts.modules_with(source, ".exponents")])
    entries = {f"{m}.weight": parts.weight_entry(source, mxfp4, f"{m}.codes", f"{m}.exponents") for m in modules}
    return Reading(entries)


class Encoder(encoder.Encoder):
    def schemes(self, weight):
        return [mxfp4] if parts.has_whole_blocks(weight, mxfp4) else []

    def specs(self, weight):
        m = weight.module
        return {f"{m}.codes": parts.elements_spec(weight), f"{m}.exponents": parts.scales_spec(weight)}

    def documents(self, model):
        return {"config.json": {**self.config, "quantization_config": {"quant_method": "acme"}}}
