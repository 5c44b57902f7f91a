"""Describes llama.cpp's loader, which needs its own tensor names and metadata, and every tensor of the model."""

from collections.abc import Iterator

from narrowfloat.checkpoints.dialects.gguf import write
from narrowfloat.checkpoints.dialects.gguf.spec import Unsupported
from narrowfloat.checkpoints.loaders.interface import Fault, Loader, Output, listed
from narrowfloat.formats.schemes import mxfp4, nvfp4


class LlamaCpp(Loader):
    NAME = "llama.cpp"
    DIALECTS = ("gguf",)

    def faults(self, output: Output) -> Iterator[Fault]:
        encoder, model = _encoder(output), output.model
        if not encoder.model:
            yield Fault(f"llama.cpp cannot run this model as we write it: {encoder.why_not_whole}")
            return
        names, layout, family = write.shapes(model), encoder.model.layout, encoder.model.family
        stored = {place.name for name in names for place in layout.places(name)}
        required = layout.required(encoder.model.settings["num_hidden_layers"], encoder.model.is_tied)
        if missing := next((name for name, theirs in required if theirs not in stored), None):
            yield Fault(f"llama.cpp needs the tensor {missing!r}, which the model lacks")
        if name := next((name for name in names if not (layout.places(name) or encoder.is_dropped(name))), None):
            yield Fault(f"llama.cpp refuses the tensor {name!r}, which is not part of its {family.architecture}")
        in_mlp = [each for each in model.weights if each.scheme == nvfp4 and ".mlp." in each.name]
        in_mlp = [each for each in in_mlp if not encoder.is_dropped(each.name)]
        if in_mlp and family.ignores_mlp_scales:
            yield Fault(
                f"llama.cpp b9222 ignores NVFP4's tensor scale in {listed(in_mlp)}, although later builds apply it",
                is_silent=True,
                layers=in_mlp,
                substitute=mxfp4,
            )
        if biased := [each for each in in_mlp if f"{each.module}.bias" in names]:
            yield Fault(
                f"llama.cpp applies NVFP4's tensor scale to the bias too, in {listed(biased)}",
                is_silent=True,
                layers=biased,
            )
        if encoder.has_tokenizer():
            try:
                _ = encoder.tokenizer_fields
            except Unsupported as reason:
                yield Fault(f"llama.cpp cannot tokenize text as this model does: {reason}")

    def notes(self, output: Output) -> Iterator[str]:
        from narrowfloat.checkpoints.dialects.gguf import tokenizer  # imports the gguf package

        encoder = _encoder(output)
        if not encoder.has_tokenizer():
            yield "The source has no tokenizer, so llama.cpp can run the file only on token ids."
        if not (model := encoder.model):
            return
        if encoder.has_tokenizer() and tokenizer.composes_characters(encoder.tokenizer_fields):
            yield "llama.cpp does not normalize text to Unicode's NFC as this tokenizer does, so pass it in NFC."
        if model.context_length < model.settings["max_position_embeddings"]:
            yield (
                f"llama.cpp lacks this model's sliding window, so the file's context length is the window's "
                f"{model.context_length:,} tokens, within which that makes no difference."
            )
        if model.rope["rope_type"] == "longrope":
            yield "llama.cpp chooses the long or the short RoPE factors by the context size, not by the text's length."
        if model.rope.get("truncate") is False:
            yield "llama.cpp rounds the ends of YaRN's ramp, as it does for every GGUF of this model."


def _encoder(output: Output) -> write.Encoder:
    assert isinstance(output.encoder, write.Encoder)
    return output.encoder
