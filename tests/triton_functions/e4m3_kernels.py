"""Kernels that use E4M3 as anyone would on an H100. Run as a script, it compiles them for GPUs that are not here."""

import json

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def convert(source, out, size: tl.constexpr):
    places = tl.program_id(0) * size + tl.arange(0, size)
    tl.store(out + places, tl.load(source + places).to(out.dtype.element_ty))


@triton.jit
def masked_copy(source, out, length, size: tl.constexpr):
    """It converts implicitly in `other` and in the store, and converts a scalar too."""
    places = tl.arange(0, size)
    values = tl.load(source + places, mask=places < length, other=1.5)
    tl.store(out + places, values.to(tl.float32) * 2 + 0 * tl.load(source).to(tl.float32))


@triton.jit
def dot(a, b, out, size: tl.constexpr):
    places = tl.arange(0, size)[:, None] * size + tl.arange(0, size)[None, :]
    tl.store(out + places, tl.dot(tl.load(a + places), tl.load(b + places)))


def compile_all(capability):
    """Returns each kernel's cache key and whether it has FP8 instructions, or None if Triton refuses it."""
    results = []
    for kernel, types, size in (
        (convert, ["*fp8e4nv", "*bf16"], 1),
        (convert, ["*fp32", "*fp8e4nv"], 64),
        (masked_copy, ["*fp8e4nv", "*fp8e4nv", "i32"], 64),
        (dot, ["*fp8e4nv", "*fp8e5", "*fp32"], 32),
    ):
        source = ASTSource(kernel, dict(zip(kernel.arg_names, [*types, "constexpr"], strict=True)), {"size": size})
        try:
            compiled = triton.compile(source, GPUTarget("cuda", capability, 32))
            results.append([compiled.hash, ".e4m3" in compiled.asm["ptx"]])
        except triton.CompilationError:
            results.append(None)
    return results


if __name__ == "__main__":
    import narrowfloat.triton

    stages = {"before": [compile_all(80), compile_all(89)]}
    with narrowfloat.triton.emulate_fp8():
        narrowfloat.triton.emulate_fp8().undo()  # which must leave the first in force
        stages["during"] = [compile_all(80), compile_all(89)]
    stages["after"] = [compile_all(80), compile_all(89)]
    print(json.dumps(stages))
