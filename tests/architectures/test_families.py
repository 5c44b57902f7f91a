"""The choice of layers, against transformers' own module types."""

import pytest
import tiny_models
import torch
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

from narrowfloat.architectures import FAMILIES, Role
from narrowfloat.architectures.roles import QUANTIZED_BY_DEFAULT
from narrowfloat.checkpoints import layers
from narrowfloat.checkpoints.containers.safetensors import TensorSpec
from narrowfloat.checkpoints.sources.opening import open_source


def test_every_known_architecture_has_a_model_here():
    assert set(tiny_models.MODELS) == {name for name, record in FAMILIES.items() if record.is_described}


def roles_by_type(model):
    """The role of each parameter that is to be quantized. Heads are what lies outside the base model."""
    body = set(model.base_model.modules())
    roles = {}
    for name, module in model.named_modules():
        if module not in body or name.endswith("shared_expert_gate"):  # a router, with one output
            continue
        if isinstance(module, torch.nn.Linear | Conv1D):
            roles[module.weight] = Role.CONV1D if isinstance(module, Conv1D) else Role.LINEAR
        elif type(module).__name__.endswith("Experts"):  # saved one by one, except for gpt-oss
            role = Role.STACKED_EXPERTS if model.config.model_type == "gpt_oss" else Role.EXPERT
            roles |= {parameter: role for parameter in module.parameters() if parameter.ndim == 3}
    if model.base_model is model and (head := model.get_output_embeddings()):
        del roles[head.weight]
    return roles


@pytest.mark.parametrize("known", [True, False], ids=["known", "lone file"])
@pytest.mark.parametrize("model_type", tiny_models.MODELS)
def test_exactly_the_linear_weights_are_chosen(tmp_path, model_type, known):
    # Saving renames and splits parameters, so each is filled with its own number to be recognised by.
    model = tiny_models.build(model_type, torch.float32)
    parameters = list(model.parameters())
    for number, parameter in enumerate(parameters):
        parameter.data.fill_(number)
    model.save_pretrained(tmp_path)
    roles = roles_by_type(model)
    saved = {name: tensor for name, tensor in load_file(tmp_path / "model.safetensors").items() if tensor.ndim > 1}
    expected = {name: roles.get(parameters[int(tensor.max())]) for name, tensor in saved.items()}

    source = open_source(tmp_path)
    specs = {name: tensor.spec for name, tensor in source.tensors.items()}
    found = layers.classify(specs, source.config if known else {})
    chosen = {layer.name: layer.role for layer in found if layer.role in QUANTIZED_BY_DEFAULT}
    assert chosen == {name: role for name, role in expected.items() if role}


def test_an_unknown_model_s_embedding_is_told_by_its_height():
    specs = {"table.weight": TensorSpec("F32", (99, 8)), "blocks.0.mix.weight": TensorSpec("F32", (99, 8))}
    assert [layer.role for layer in layers.classify(specs, {"vocab_size": 99})] == [Role.EMBEDDING, Role.LINEAR]
