"""Small diffusers models and pipelines with random weights."""

import copy

import diffusers
import torch
import transformers

import narrowfloat as nf

FLUX = {
    "in_channels": 16,
    "num_layers": 1,
    "num_single_layers": 2,
    "num_attention_heads": 1,
    "joint_attention_dim": 32,
    "pooled_projection_dim": 32,
    "guidance_embeds": True,
}


def randomized(model):
    """Makes every vector distinct too, so that two norms cannot be exchanged unnoticed."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def flux():
    torch.manual_seed(0)
    return randomized(diffusers.FluxTransformer2DModel(**FLUX))


@torch.no_grad()
def step(model, device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    shapes = {"hidden_states": (1, 16, 16), "encoder_hidden_states": (1, 8, 32), "pooled_projections": (1, 32)}
    shapes |= {"timestep": (1,), "guidance": (1,), "img_ids": (16, 3), "txt_ids": (8, 3)}
    inputs = {name: torch.rand(shape, generator=generator).to(device, dtype) for name, shape in shapes.items()}
    return model(**inputs).sample.float().cpu()


def pipeline(transformer=None):
    torch.manual_seed(2)
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=1, shift_factor=0.1, sample_size=16)
    t5 = transformers.T5EncoderModel(
        transformers.T5Config(vocab_size=64, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4)
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    result = diffusers.FluxPipeline(scheduler, vae.eval(), None, None, t5.eval(), None, transformer or flux())
    result.set_progress_bar_config(disable=True)
    return result


def picture(pipe, device="cpu"):
    generator = torch.Generator().manual_seed(3)
    text, pooled = (torch.randn(shape, generator=generator).to(device) for shape in ((1, 8, 32), (1, 32)))
    options = {"height": 16, "width": 16, "num_inference_steps": 2, "generator": generator, "output_type": "pt"}
    return pipe(prompt_embeds=text, pooled_prompt_embeds=pooled, **options).images.cpu()


def values(folder):
    """Returns a checkpoint's tensors, dequantized."""
    found = nf.load(folder, framework="torch").items()
    return {name: nf.dequantize(each) if isinstance(each, nf.Quantized) else each.clone() for name, each in found}


def with_values(model, folder):
    """Returns a copy of a stock model that has the checkpoint's values."""
    result = copy.deepcopy(model)
    result.load_state_dict(values(folder))
    return result


def lora(folder):
    """Writes an adapter for packed layers and for a kept one. Returns the change to each weight."""
    torch.manual_seed(4)
    tensors, changes, model = {}, {}, flux()
    for name in ("transformer_blocks.0.attn.to_q", "single_transformer_blocks.1.proj_out", "x_embedder"):
        rows, columns = model.get_submodule(name).weight.shape
        down, up = 0.2 * torch.randn(4, columns), 0.2 * torch.randn(rows, 4)
        tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
        changes[f"{name}.weight"] = up @ down
    diffusers.FluxPipeline.save_lora_weights(folder, transformer_lora_layers=tensors)
    return changes
