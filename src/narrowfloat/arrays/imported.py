"""torch, if the caller has imported it, for code that `torch.compile` traces.

Such code must leave `sys.modules` alone. Dynamo would walk through it, and fail if another thread imported something.
"""

import sys
from typing import Any

torch: Any = None  # read it after `has_torch`


def has_torch() -> bool:
    global torch
    torch = sys.modules.get("torch")
    return torch is not None


vars(has_torch)["_dynamo_marked_constant"] = True  # as `torch.compiler.assume_constant_result` does: run, not traced
