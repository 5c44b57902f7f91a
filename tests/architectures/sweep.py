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
from functools import partial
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
# Stock transformers takes some stacked experts only in these dialects. They are tried if both schemes are refused.
OTHER_DIALECTS = (("mxfp4", "gpt-oss"), ("fp8_block", "fp8"))
ONLY_FLOAT32 = ("xlstm",)  # transformers itself fails on these in bfloat16
WORKS = "works"


class Family:
    """One tiny model, to be quantized to one scheme. Each `check_` method is one of the `WAYS`."""

    def __init__(self, model_type, scheme, folder):
        self.scheme, self.folder, self.source = scheme, folder, folder / "source"
        self.dtype = torch.float32 if model_type in ONLY_FLOAT32 else SCHEMES.get(scheme, torch.float32)
        model = shrinking.build(model_type)
        is_listed = model.config.model_type in CAUSAL_MODELS  # a few families' text configs are not
        self.model_class = transformers.AutoModelForCausalLM if is_listed else type(model)
        model.to(self.dtype).save_pretrained(self.source)
        self.original = self.stock(self.source, torch.float32)

    def stock(self, path, dtype, **options):
        model, found = self.model_class.from_pretrained(path, dtype=dtype, output_loading_info=True, **options)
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
            is_multiplied = isinstance(owner, torch.nn.Linear | Conv1D) or re.search(
                "(?i)expert|moe", f"{name} {type(owner).__name__}"
            )
            assert is_multiplied or not is_changed, f"{name}, of a {type(owner).__name__}, was quantized"
            if parameter.ndim > 1 and any(part.isdigit() for part in name.split(".")) and "embed" not in name:
                in_blocks, changed = in_blocks + parameter.numel(), changed + parameter.numel() * is_changed
        assert changed > in_blocks / 2, f"only {changed} of the blocks' {in_blocks} weights were quantized"
        return model

    def check_stock(self, dialect="compressed-tensors"):
        out = self.folder / "for-transformers"
        quantize_checkpoint(self.source, self.scheme, out, dialect=dialect, loaders=["transformers"])
        # transformers would otherwise download kernels for gpt-oss.
        options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if dialect == "gpt-oss" else {}
        assert_same_logits(self.stock(out, self.dtype, **options), self.expanded(out, self.dtype))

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
        assert_same_logits(nft.from_pretrained(self.source, scheme=self.scheme, dtype=torch.float32), model)


def assert_same_logits(model, reference):
    found, expected = logits_of(model), logits_of(reference)
    error = float((found - expected).abs().max() / expected.abs().max())
    assert error < 1e-3, f"the logits are off by {error:.2g} of the largest"


def _outcome(check, *arguments):
    try:
        check(*arguments)
    except nf.Error as error:
        return error.problem.removeprefix("quantize: ")
    return WORKS


def sweep(model_type):
    """Returns the outcome of each of the `WAYS` for each scheme: `WORKS`, or our reason for refusing.

    It returns None if the model cannot be built.
    """
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            families = [Family(model_type, scheme, Path(scratch, scheme)) for scheme in SCHEMES]
        except Exception:
            return None
        results = [
            {each.scheme: _outcome(check, each) for each in families}
            for check in (Family.check_stock, Family.check_from_pretrained, Family.check_quantize_model)
        ]
        for scheme, dialect in OTHER_DIALECTS:
            if WORKS not in results[0].values():
                family = Family(model_type, scheme, Path(scratch, dialect))
                if _outcome(family.check_stock, dialect) == WORKS:
                    results[0][f"{scheme} in the {dialect} dialect"] = WORKS
        return results


def works(result):
    """Returns whether each way works, in at least one scheme."""
    return all(WORKS in way.values() for way in result)


def page(results):
    """Returns the docs' page, whose introduction stays as it is."""
    built = {name: result for name, result in sorted(results.items()) if result}
    whole = [name for name, result in built.items() if {each for way in result for each in way.values()} == {WORKS}]
    rows = ["| family | way | works with | refusal |", "|---|---|---|---|"]
    for name, result in built.items():
        for title, way in zip(WAYS, result, strict=True):
            if reason := next((each for each in way.values() if each != WORKS), None):
                working = ", ".join(scheme for scheme, each in way.items() if each == WORKS)
                rows.append(f"| {name} | {title} | {working or '**nothing**'} | {reason} |")
    summary = (
        f"Of the {len(results)} causal language models in transformers {transformers.__version__}, {len(built)} can be "
        f"built tiny. {sum(map(works, built.values()))} of those work in all three ways, and {len(whole)} of them do "
        "so in both schemes."
    )
    fill = partial(textwrap.fill, width=130, break_on_hyphens=False)
    sections = {
        "Result": fill(summary),
        "Families that work in both schemes": fill(", ".join(whole)),
        "Refusals": "\n".join(rows),
        "Families that could not be built tiny": fill(", ".join(sorted(results.keys() - built.keys()))),
    }
    return PAGE.read_text().partition("\n## ")[0] + "".join(f"\n## {key}\n\n{text}\n" for key, text in sections.items())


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
        print(name, results[name] or "cannot be built", flush=True)
    if options.write:
        PAGE.write_text(page(results))
        PACKAGE_LIST.write_text("".join(f"{name}\n" for name in sorted(results) if results[name]))


if __name__ == "__main__":
    main()
