"""The names and tables that the reader and the encoder share."""

from narrowfloat.checkpoints.global_scales import ScaleConvention

KEY = "narrowfloat"
VERSION = (1, 0)
VERSION_TEXT = "{}.{}".format(*VERSION)
OTHER_CONVENTIONS: tuple[ScaleConvention, ...] = ("divisor", "amax")
