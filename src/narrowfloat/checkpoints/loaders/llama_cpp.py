"""Describes llama.cpp's loader, which needs its own tensor names and metadata, and every tensor of the model."""

from collections.abc import Iterator

from narrowfloat.checkpoints.dialects.gguf import llama, write
from narrowfloat.checkpoints.dialects.gguf.llama import Unsupported
from narrowfloat.checkpoints.loaders.interface import Fault, Loader, Output, listed
from narrowfloat.formats.schemes import nvfp4


class LlamaCpp(Loader):
    NAME = "llama.cpp"
    DIALECTS = ("gguf",)

    def faults(self, output: Output) -> Iterator[Fault]:
        encoder, model = _encoder(output), output.model
        if not encoder.llama:
            yield Fault(f"llama.cpp cannot run this model as we write it: {encoder.why_not_llama}")
            return
        names = write.shapes(model)
        required = encoder.llama.required(bool(encoder.config.get("tie_word_embeddings")))
        if missing := next((name for name in required if name not in names), None):
            yield Fault(f"llama.cpp needs the tensor {missing!r}, which the model lacks")
        unknown = (name for name in names if not (llama.gguf_name(name) or encoder.is_dropped(name)))
        if name := next(unknown, None):
            yield Fault(f"llama.cpp refuses the tensor {name!r}, which is not part of a Llama")
        in_mlp = (each for each in model.weights if each.scheme == nvfp4 and ".mlp." in each.name)
        if biased := [weight for weight in in_mlp if f"{weight.module}.bias" in names]:
            yield Fault(
                f"llama.cpp applies NVFP4's tensor scale to the bias too, in {listed(biased)}",
                is_silent=True,
                layers=biased,
            )
        if encoder.has_tokenizer():
            try:
                encoder.tokenizer_fields()
            except Unsupported as reason:
                yield Fault(f"llama.cpp cannot tokenize text as this model does: {reason}")

    def notes(self, output: Output) -> Iterator[str]:
        if not _encoder(output).has_tokenizer():
            yield "The source has no tokenizer, so llama.cpp can run the file only on token ids."


def _encoder(output: Output) -> write.Encoder:
    assert isinstance(output.encoder, write.Encoder)
    return output.encoder
