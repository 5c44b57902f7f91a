"""The main job, from the hub to generated text."""

import subprocess
import sys

from transformers import AutoModelForCausalLM, AutoTokenizer


def test_smollm2_in_nvfp4_answers_a_question(tmp_path):
    arguments = ["quantize", "HuggingFaceTB/SmolLM2-135M-Instruct", "--scheme", "nvfp4", "-o", tmp_path / "out"]
    result = subprocess.run([sys.executable, "-m", "narrowfloat", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    (total,) = (line.split() for line in result.stdout.splitlines() if line.startswith("total"))
    assert float(total[-2]) >= 21.75  # pooled SQNR in dB
    assert "210 weights" in result.stdout

    model, info = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(info.values())
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    tokens = model.generate(**inputs, max_new_tokens=10, do_sample=False)
    assert "Paris" in tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :])
