"""Stock vLLM generates from what `narrowfloat quantize` writes."""

from vllm import SamplingParams


def answer(llm):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    return llm.chat(question, SamplingParams(temperature=0, max_tokens=8), use_tqdm=False)[0].outputs[0].text


def test_the_stand_ins_run_the_unquantized_model(engine, smollm2):
    with engine(smollm2) as llm:
        assert answer(llm) == "The capital of France is Paris."
