"""Small checkpoints written and read with the safetensors package, without torch."""

import json
from unittest import mock

import ml_dtypes
import numpy as np
import safetensors
from safetensors.numpy import save_file

SCHEMES = ["fp8_tensor", "fp8_row", "fp8_group", "fp8_block", "mxfp8", "mxfp6", "mxfp4", "nvfp4"]
CONFIG = {"model_type": "llama", "dtype": "bfloat16"}
Q, K, V, OUT = (f"model.layers.0.self_attn.{name}_proj.weight" for name in "qkvo")
GATE, UP, DOWN = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "up", "down"))


def weights(dtype=ml_dtypes.bfloat16):
    """One block of a Llama, each tensor larger in magnitude than the one before."""
    shapes = {Q: (128, 128), K: (64, 128), V: (64, 128), OUT: (128, 128), GATE: (256, 128), UP: (256, 128)}
    shapes |= {DOWN: (128, 256), "model.embed_tokens.weight": (50, 128), "model.norm.weight": (128,)}
    random = np.random.default_rng(0)
    return {name: random.normal(0, 0.01 * 2**i, shape).astype(dtype) for i, (name, shape) in enumerate(shapes.items())}


def write(folder, tensors=None, config=CONFIG, n_shards=1):
    tensors = weights() if tensors is None else tensors
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text("{}")
    if n_shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    files = {name: f"model-{i % n_shards + 1:05}-of-{n_shards:05}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def stored(folder):
    """name: (dtype, shape, bytes) for every tensor in a folder."""
    return {
        name: (tensor["dtype"], tuple(tensor["shape"]), bytes(tensor["data"]))
        for path in folder.glob("*.safetensors")
        for name, tensor in safetensors.deserialize(path.read_bytes())
    }


def unchecked():
    """Within this, an output is written as if no loader had a problem with it, to show what the loader then does."""
    return mock.patch("narrowfloat.checkpoints.loaders._worst", lambda *_: None)
