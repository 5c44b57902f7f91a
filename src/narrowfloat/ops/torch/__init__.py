"""The operations under torch's tracers and autograd. Importing this registers `torch.ops.narrowfloat.*`."""

from narrowfloat.ops.torch import autograd, decompositions  # noqa: F401
