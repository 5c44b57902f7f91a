"""Each private name of PEFT that we use still means what we take it to mean."""

import peft
import pytest
from torch import nn

from narrowfloat.torch.integrations.peft import internals


def test_a_registered_layer_wraps_its_type():
    class Custom(peft.tuners.lora.Linear):
        pass

    config = peft.LoraConfig(target_modules=["0"])
    internals.register_layers(config, {nn.Linear: Custom})
    assert type(peft.get_peft_model(nn.Sequential(nn.Linear(4, 4)), config).get_base_model()[0]) is Custom


def test_the_merge_check_runs_first_and_can_be_removed():
    model = peft.get_peft_model(nn.Sequential(nn.Linear(4, 4)), peft.LoraConfig(target_modules=["0"]))
    internals.set_merge_check(model, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.merge_and_unload()
    assert not model.get_base_model()[0].merged
    internals.set_merge_check(model, None)
    assert type(model.merge_and_unload()[0]) is nn.Linear
