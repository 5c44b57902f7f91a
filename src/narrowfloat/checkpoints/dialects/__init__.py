"""The registry of dialects. A dialect is one convention for naming and storing quantized weights in a checkpoint."""

from typing import NamedTuple, Protocol

from narrowfloat.checkpoints.dialects import encoder, fp8, gpt_oss, mlx
from narrowfloat.checkpoints.dialects.comfyui import read as comfyui_read
from narrowfloat.checkpoints.dialects.comfyui import write as comfyui_write
from narrowfloat.checkpoints.dialects.compressed_tensors import read as compressed_tensors_read
from narrowfloat.checkpoints.dialects.compressed_tensors import write as compressed_tensors_write
from narrowfloat.checkpoints.dialects.gguf import read as gguf_read
from narrowfloat.checkpoints.dialects.gguf import write as gguf_write
from narrowfloat.checkpoints.dialects.interface import Reading
from narrowfloat.checkpoints.dialects.modelopt import read as modelopt_read
from narrowfloat.checkpoints.dialects.modelopt import write as modelopt_write
from narrowfloat.checkpoints.dialects.narrowfloat import read as narrowfloat_read
from narrowfloat.checkpoints.dialects.narrowfloat import write as narrowfloat_write
from narrowfloat.checkpoints.dialects.quark import read as quark_read
from narrowfloat.checkpoints.dialects.quark import write as quark_write
from narrowfloat.checkpoints.sources.opening import Source


class Reader(Protocol):
    """The module that reads a dialect."""

    def recognizes(self, source: Source) -> bool:
        """Returns whether the config or the headers identify this dialect beyond doubt."""

    def lacks(self, source: Source) -> str | None:
        """Names the missing config or metadata, if the tensor names suit this dialect but do not prove it."""

    def read(self, source: Source) -> Reading:
        """Parses the headers, and raises `CheckpointError` for anything that is unknown or ambiguous.

        When the user names the dialect, this is called without `recognizes`. Each `Entry.read` must be picklable.
        """


class Dialect(NamedTuple):
    reader: Reader
    Encoder: type[encoder.Encoder]


DIALECTS = {
    "comfyui": Dialect(comfyui_read, comfyui_write.Encoder),
    "compressed-tensors": Dialect(compressed_tensors_read, compressed_tensors_write.Encoder),
    "fp8": Dialect(fp8, fp8.Encoder),
    "gguf": Dialect(gguf_read, gguf_write.Encoder),
    "gpt-oss": Dialect(gpt_oss, gpt_oss.Encoder),
    "mlx": Dialect(mlx, mlx.Encoder),
    "modelopt": Dialect(modelopt_read, modelopt_write.Encoder),
    "narrowfloat": Dialect(narrowfloat_read, narrowfloat_write.Encoder),
    "quark": Dialect(quark_read, quark_write.Encoder),
}
