"""Stock vLLM's engine generates from what `narrowfloat quantize` writes."""

import gpu_stand_ins
import pytest
from vllm import SamplingParams

from narrowfloat.checkpoints import quantize_checkpoint


@pytest.mark.parametrize(
    ("dialect", "scheme", "activations"),
    [
        ("compressed-tensors", "nvfp4", None),
        ("compressed-tensors", "fp8_row", "fp8_row"),
        ("fp8", "fp8_tensor", None),
        ("modelopt", "nvfp4", None),
        ("quark", "mxfp6", None),
    ],
)
def test_it_answers_a_question(engine, smollm2, tmp_path, dialect, scheme, activations):
    quantize_checkpoint(smollm2, scheme, tmp_path / "output", dialect=dialect, activations=activations, loaders="vllm")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with gpu_stand_ins.installed(), engine(tmp_path / "output") as llm:
        (result,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=7), use_tqdm=False)
        (n_quantized,) = llm.apply_model(lambda model: sum(hasattr(each, "decoded") for each in model.modules()))
    assert n_quantized == 4 * 30
    assert result.outputs[0].text.startswith("The capital of France is Paris")
