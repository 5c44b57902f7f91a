"""PyTorch modules whose weights stay packed. Importing the package registers `torch.ops.narrowfloat`."""

from narrowfloat.errors import require

require("torch", "narrowfloat.torch")

from narrowfloat.ops.torch import operators  # noqa: E402, F401
from narrowfloat.torch.decoding.compare import TextComparison, compare_models  # noqa: E402
from narrowfloat.torch.decoding.generate import generate_text, which_decoder  # noqa: E402
from narrowfloat.torch.decoding.tokenizer import load_tokenizer  # noqa: E402
from narrowfloat.torch.integrations.peft.add import add_lora  # noqa: E402
from narrowfloat.torch.integrations.peft.merge import merge_lora  # noqa: E402
from narrowfloat.torch.integrations.transformers.load import from_pretrained  # noqa: E402
from narrowfloat.torch.integrations.transformers.save import save_pretrained  # noqa: E402
from narrowfloat.torch.nn.experts import Experts, GroupedLinear  # noqa: E402
from narrowfloat.torch.nn.modules import Embedding, Linear  # noqa: E402
from narrowfloat.torch.nn.packed_weight import PackedWeight  # noqa: E402
from narrowfloat.torch.nn.training_linear import TrainingLinear  # noqa: E402
from narrowfloat.torch.quantizing import quantize_model  # noqa: E402
from narrowfloat.torch.selection import ModelReport  # noqa: E402
from narrowfloat.torch.training import convert_for_training  # noqa: E402

__all__ = [
    "Embedding",
    "Experts",
    "GroupedLinear",
    "Linear",
    "ModelReport",
    "PackedWeight",
    "TextComparison",
    "TrainingLinear",
    "add_lora",
    "compare_models",
    "convert_for_training",
    "from_pretrained",
    "generate_text",
    "load_tokenizer",
    "merge_lora",
    "quantize_model",
    "save_pretrained",
    "which_decoder",
]
