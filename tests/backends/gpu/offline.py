"""Compiles kernels for a GPU that is not here. Import this before any kernel runs, and not under the interpreter."""

import os

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from narrowfloat.backends.gpu.gemm import dispatch
from narrowfloat.backends.gpu.runtime import device, launch


class _Driver:
    def __init__(self, name):
        self.name = name

    def get_current_target(self):
        if self.name.startswith("gfx"):
            return GPUTarget("hip", self.name, 64)
        return GPUTarget("cuda", int(self.name.removeprefix("sm_")), 32)

    def get_current_device(self):
        return self.name  # Triton keeps one cache per device

    def get_current_stream(self, device):
        return 0


def compile_instead_of_running(target):
    """Makes every later launch compile its kernel without running it. Returns the list that collects the kernels."""
    compiled = []
    run = JITFunction.__dict__.get("original_run", JITFunction.run)

    def warm_up(kernel, *arguments, grid, warmup, **options):
        compiled.append(run(kernel, *arguments, grid=grid, warmup=True, **options))

    described = device.Target(target, -1, 132, int(target[3:]) if target.startswith("sm_") else 0)
    os.environ["NARROWFLOAT_BACKEND"] = "gpu"
    triton.runtime.driver.set_active(_Driver(target))
    JITFunction.original_run, JITFunction.run = run, warm_up
    launch.target_of = dispatch.target_of = lambda buffer: described
    return compiled
