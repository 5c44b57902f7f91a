"""No causal language model in transformers is silently wrong or crashes, and the docs say which are refused."""

import pytest
import sweep
from shrinking import CAUSAL_MODELS

from narrowfloat import architectures

# One of each kind of trouble: stacks in each orientation, interleaved and split weights, hybrids, aliases and tables.
SAMPLE = (
    *("aria_text", "dbrx", "exaone", "gemma4_text", "gpt2", "gpt_oss", "granitemoe", "inkling2_text", "kimi_linear"),
    *("llama4_text", "mamba", "qwen3_5_moe_text", "qwen4_exp_text", "sarvam_moe"),
)


@pytest.mark.parametrize("model_type", SAMPLE)
def test_a_sample_is_right_or_refused_as_the_docs_say(model_type):
    result = sweep.sweep(model_type)
    assert result and architectures.find({"model_type": model_type}).is_tested

    def rows(page):
        return [line for line in page.splitlines() if line.startswith(f"| {model_type} |")]

    assert rows(sweep.page({model_type: result})) == rows(sweep.PAGE.read_text())


def test_all_are_right_or_refused_as_the_docs_say_and_nine_in_ten_work(pytestconfig):
    if not pytestconfig.getoption("all_cases"):
        pytest.skip("needs --all-cases")
    results = {name: sweep.sweep(name) for name in CAUSAL_MODELS}
    built = [result for result in results.values() if result]
    assert sum(map(sweep.works, built)) >= 0.9 * len(built) > 0.8 * len(results)
    assert sweep.page(results) == sweep.PAGE.read_text()
