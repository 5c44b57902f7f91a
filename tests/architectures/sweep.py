"""Quantizes every causal language model in the installed transformers, as a tiny random model, in three ways.

    python tests/architectures/sweep.py llama gpt2    prints what happens to these families
    python tests/architectures/sweep.py --write       sweeps all, and rewrites the package's list and the docs' table

Each way must give the logits that stock transformers gives on the same weights expanded to floats, or be refused with
an error of ours. Anything else raises.
"""

import argparse
import re
import tempfile
import textwrap
import warnings
from pathlib import Path

import shrinking
import torch
import transformers
from shrinking import CAUSAL_MODELS, logits_of
from transformers.pytorch_utils import Conv1D

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.checkpoints import convert_checkpoint, quantize_checkpoint

ROOT = Path(__file__).parents[2]
PAGE, PACKAGE_LIST = ROOT / "docs/reference/families.md", ROOT / "src/narrowfloat/architectures/swept.txt"
WAYS = ("`quantize`, then stock transformers", "`nft.from_pretrained`", "`quantize_model`")
# Each scheme has a dtype that holds its values exactly. Only FP8 can store every matrix that is chosen by mistake.
SCHEMES = {"mxfp4": torch.bfloat16, "fp8_row": torch.float32}
ONLY_FLOAT32 = ("xlstm",)  # transformers itself fails on these in bfloat16
WORKS, NOT_BUILT = "works", "not built"


class Family:
    """One tiny model, to be quantized to one scheme. Each `check_` method is one of the `WAYS`."""

    def __init__(self, model_type, scheme, folder):
        self.scheme, self.folder, self.source = scheme, folder, folder / "source"
        self.dtype = torch.float32 if model_type in ONLY_FLOAT32 else SCHEMES[scheme]
        model = shrinking.build(model_type)
        is_listed = model.config.model_type in CAUSAL_MODELS  # a few families' text configs are not
        self.model_class = transformers.AutoModelForCausalLM if is_listed else type(model)
        model.to(self.dtype).save_pretrained(self.source)
        self.original = self.stock(self.source, torch.float32)

    def stock(self, path, dtype):
        model, found = self.model_class.from_pretrained(path, dtype=dtype, output_loading_info=True)
        assert not any(found.values()), f"stock transformers misreads {path.name}: {found}"
        return model

    def expanded(self, packed, dtype):
        """Loads `packed` as floats, and checks that they are near the original's and that the right ones changed."""
        floats = packed.with_name(f"{packed.name}-floats")
        convert_checkpoint(packed, "float32", floats)
        model, originals = self.stock(floats, dtype), dict(self.original.named_parameters())
        in_blocks = changed = 0
        for name, parameter in model.named_parameters():
            error = float((parameter.float() - originals[name]).norm() / originals[name].norm().clamp(min=1e-9))
            assert error < 0.2, f"{name} is off by {error:.2f}"
            is_changed, owner = error > 0.01, model.get_submodule(name.rpartition(".")[0])
            is_multiplied = isinstance(owner, torch.nn.Linear | Conv1D) or re.search("(?i)expert|moe", name)
            assert is_multiplied or not is_changed, f"{name}, of a {type(owner).__name__}, was quantized"
            if parameter.ndim > 1 and any(part.isdigit() for part in name.split(".")) and "embed" not in name:
                in_blocks, changed = in_blocks + parameter.numel(), changed + parameter.numel() * is_changed
        assert changed > in_blocks / 2, f"only {changed} of the blocks' {in_blocks} weights were quantized"
        return model

    def check_stock(self):
        quantize_checkpoint(self.source, self.scheme, out := self.folder / "for-transformers", loaders=["transformers"])
        assert_same_logits(self.stock(out, self.dtype), self.expanded(out, self.dtype))

    def check_from_pretrained(self):
        if not (out := self.folder / "for-transformers").exists():
            quantize_checkpoint(self.source, self.scheme, out := self.folder / "for-us", dialect="narrowfloat")
        model = nft.from_pretrained(out, dtype=torch.float32)
        assert any(isinstance(each, nft.PackedWeight) for each in model.modules()), "no weight stays packed"
        assert_same_logits(model, self.expanded(out.rename(self.folder / "loaded"), torch.float32))

    def check_quantize_model(self):
        model = self.stock(self.source, torch.float32)
        nft.quantize_model(model, self.scheme)
        nft.save_pretrained(model, out := self.folder / "saved", dialect="narrowfloat")
        assert_same_logits(model, self.expanded(out, torch.float32))


def assert_same_logits(model, reference):
    found, expected = logits_of(model), logits_of(reference)
    error = float((found - expected).abs().max() / expected.abs().max())
    assert error < 1e-3, f"the logits are off by {error:.2g} of the largest"


def sweep(model_type):
    """Returns, for each of the `WAYS`, `WORKS` or our reason for refusing. It is None if no model can be built."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            family = Family(model_type, Path(folder))
        except Exception:
            return None
        results = []
        for check in (family.check_stock, family.check_from_pretrained, family.check_quantize_model):
            try:
                check()
                results.append(WORKS)
            except nf.Error as error:
                results.append(error.problem.replace(folder, ""))
        return tuple(results)


def write(results):
    built = {name: result for name, result in sorted(results.items()) if result}
    working = [name for name, result in built.items() if set(result) == {WORKS}]
    rows = [
        f"| {name} | {way} | {reason.replace('|', '/')} |"
        for name, result in built.items()
        for way, reason in zip(WAYS, result, strict=True)
        if reason != WORKS
    ]
    summary = (
        f"Of the {len(results)} causal language models in transformers {transformers.__version__}, {len(built)} can be "
        f"built tiny. {len(working)} of those work in all three ways, and the others are refused in at least one."
    )
    sections = {
        "Result": summary,
        "Working": ", ".join(working),
        "Refused": None,
        "Not built": ", ".join(sorted(results.keys() - built.keys())),
    }
    table = "\n".join(["| family | way | the error |", "|---|---|---|", *rows])
    text = "".join(
        f"\n## {title}\n\n{table if body is None else textwrap.fill(body, 130, break_on_hyphens=False)}\n"
        for title, body in sections.items()
    )
    PAGE.write_text(PAGE.read_text().partition("\n## ")[0] + text)
    PACKAGE_LIST.write_text("".join(f"{name}\n" for name in built))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = {}
    for name in CAUSAL_MODELS if options.write else options.families:
        results[name] = sweep(name)
        print(name, results[name] or NOT_BUILT, flush=True)
    if options.write:
        write(results)


if __name__ == "__main__":
    main()
