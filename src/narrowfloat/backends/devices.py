"""Checks a device before a long job starts."""

import re

from narrowfloat.errors import InvalidValueError, UnavailableError, require


def check_device(operation: str, device: object) -> str:
    """The name of a device that exists. Only a GPU needs torch."""
    name = f"cuda:{device}" if isinstance(device, int) else str(device).lower()
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", name):
        raise InvalidValueError(f"{operation}: unknown device {device!r}", "pass 'cpu', 'cuda' or 'cuda:N'")
    if name != "cpu":
        n_devices = require("torch", f"device {name!r}", "gpu").cuda.device_count()
        if int(name.partition(":")[2] or 0) >= n_devices:
            raise UnavailableError(f"{operation}: there is no device {name!r}", f"torch finds {n_devices} GPUs here")
    return name
