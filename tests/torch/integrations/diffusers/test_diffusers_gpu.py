"""Offloading, LoRA and compiling, on a GPU."""

import pytest
import tiny_diffusion as tiny
import torch

import narrowfloat.torch as nft
from narrowfloat.checkpoints import quantize_checkpoint

pytestmark = pytest.mark.gpu
GROUPS = {"onload_device": torch.device("cuda"), "offload_device": torch.device("cpu")}
OFFLOADING = {
    "model": lambda pipe: pipe.enable_model_cpu_offload(),
    "sequential": lambda pipe: pipe.enable_sequential_cpu_offload(),
    "blocks": lambda pipe: pipe.enable_group_offload(**GROUPS, offload_type="block_level", num_blocks_per_group=1),
    "leaves": lambda pipe: pipe.enable_group_offload(**GROUPS, offload_type="leaf_level", use_stream=True),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("flux")
    tiny.flux().save_pretrained(root / "source")
    return quantize_checkpoint(root / "source", "nvfp4", root / "out").output


@pytest.mark.parametrize("kind", OFFLOADING)
def test_offloading_gives_the_same_picture_and_leaves_no_weight_on_the_gpu(folder, tmp_path, kind):
    stock, pipe = tiny.pipeline(tiny.with_values(tiny.flux(), folder)), tiny.pipeline(nft.from_pretrained(folder))
    tiny.lora(tmp_path)
    for each in (stock, pipe):
        each.load_lora_weights(tmp_path)
    wanted = tiny.picture(stock.to("cuda"), "cuda")
    OFFLOADING[kind](pipe)
    for _ in range(2):
        torch.testing.assert_close(tiny.picture(pipe, "cuda"), wanted, rtol=0, atol=5e-3)
    assert not any(each.is_cuda for each in (*pipe.transformer.parameters(), *pipe.transformer.buffers()))


def test_compiled_fp8_activations_agree_with_eager_ones():
    model = tiny.flux().to("cuda", torch.bfloat16)
    nft.quantize_model(model, "fp8_row", activations="fp8_row")
    wanted = tiny.step(model, "cuda", torch.bfloat16)
    for block in model.single_transformer_blocks:
        block.compile(fullgraph=True)
    assert (tiny.step(model, "cuda", torch.bfloat16) - wanted).norm() < 0.03 * wanted.norm()
