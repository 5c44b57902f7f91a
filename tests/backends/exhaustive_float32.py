"""Casts all 2^32 float32 values to every dtype and compares with ml_dtypes. Too slow for every run: `make exhaustive`.

With --gpu, the GPU's bytes are compared with the CPU's, with and without saturation.
"""

import sys

import numpy as np

import narrowfloat as nf
from narrowfloat.backends import cpu

CHUNK = 1 << 24


def canonical(dtype):
    """A table that gives every NaN one code."""
    table = np.arange(256, dtype=np.uint8)
    return np.where(np.isnan(table.view(dtype.numpy)), 255, table).astype(np.uint8)


@np.errstate(all="ignore")
def against_ml_dtypes(dtype, start):
    x = np.arange(start, start + CHUNK, dtype=np.uint32).view(np.float32)
    expected, wrong = x.astype(dtype.numpy).view(np.uint8), 0
    if not dtype.has_nan:
        expected[np.isnan(x)] = dtype.max_code
    for target in cpu.targets():
        with cpu.use_target(target):
            found = nf.cast(x, dtype, saturate=False, packed=False).data
        differs = np.flatnonzero(found != expected)
        wrong += np.count_nonzero(canonical(dtype)[found[differs]] != canonical(dtype)[expected[differs]])
    return wrong


def gpu_against_cpu():
    import torch

    wrong = dict.fromkeys(nf.DTYPES, 0)
    for start in range(-(1 << 31), 1 << 31, 1 << 28):
        x = torch.arange(start, start + (1 << 28), device="cuda").int().view(torch.float32)
        on_host = x.cpu()
        for name, dtype in nf.DTYPES.items():
            table = torch.from_numpy(canonical(dtype)).cuda()
            for saturate in (True, False) if dtype.has_nan else (True,):
                found, expected = (nf.cast(each, dtype, saturate=saturate).data.cuda() for each in (x, on_host))
                if dtype.has_nan:
                    found, expected = table[found.int()], table[expected.int()]
                wrong[name] += int((found != expected).sum())
    return wrong


def main():
    if "--gpu" in sys.argv:
        print("GPU against CPU, wrong bytes:", wrong := gpu_against_cpu())
    else:
        wrong = {}
        for name, dtype in nf.DTYPES.items():
            wrong[name] = sum(against_ml_dtypes(dtype, start) for start in range(0, 1 << 32, CHUNK))
            print(f"{name} on {', '.join(cpu.targets())}: {wrong[name]} of 2^32 differ from ml_dtypes", flush=True)
    sys.exit(any(wrong.values()))


if __name__ == "__main__":
    main()
