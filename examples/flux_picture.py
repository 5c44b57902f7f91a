"""Makes one picture with a FLUX.1 pipeline's own transformer and one with a packed transformer, and compares them.

    python examples/flux_picture.py black-forest-labs/FLUX.1-schnell --scheme nvfp4

Without a pipeline it builds a tiny one with random weights, whose pictures are noise.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import diffusers
import torch

import narrowfloat.torch as nft


def save_tiny_pipeline(folder: Path) -> None:
    torch.manual_seed(0)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=1, num_attention_heads=1
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=1, shift_factor=0.0)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    diffusers.FluxPipeline(scheduler, vae, None, None, None, None, transformer).save_pretrained(folder)


def draw(source: str, prompt: dict[str, Any], side: int, **components: Any) -> torch.Tensor:
    pipeline = diffusers.FluxPipeline.from_pretrained(source, dtype=torch.bfloat16, **components)
    if torch.cuda.is_available():
        pipeline.enable_model_cpu_offload()
    options = {"height": side, "width": side, "num_inference_steps": 4, "output_type": "pt"}
    return pipeline(**prompt, **options, generator=torch.Generator().manual_seed(0)).images[0].float().cpu()


def main(arguments: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pipeline", nargs="?", help="a folder or a hub id")
    parser.add_argument("--scheme", default="nvfp4")
    parser.add_argument("--prompt", default="a lighthouse on a cliff at dawn")
    parser.add_argument("--output", type=Path, default=Path("picture.png"))
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        source, side, prompt, absent = options.pipeline, 1024, {"prompt": options.prompt}, {}
        if source is None:
            save_tiny_pipeline(Path(scratch))
            source, side = scratch, 32
            absent = dict.fromkeys(("text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"))
            shapes = {"prompt_embeds": (1, 8, 4096), "pooled_prompt_embeds": (1, 768)}
            prompt = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
        original = draw(source, prompt, side, **absent)
        transformer = nft.from_pretrained(f"{source}/transformer", scheme=options.scheme, dtype="bfloat16")
        packed = draw(source, prompt, side, transformer=transformer, **absent)
    both = torch.cat([original, packed], -1).permute(1, 2, 0).numpy()
    diffusers.utils.numpy_to_pil(both)[0].save(options.output)
    psnr = float(-10 * (packed - original).square().mean().log10())
    print(
        f"Wrote {options.output}: bfloat16 on the left and {options.scheme} on the right, with a PSNR of {psnr:.1f} dB."
    )
    return psnr


if __name__ == "__main__":
    main()
