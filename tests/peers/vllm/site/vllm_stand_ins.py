"""Stands in, with torch, for the C++ operations that vLLM's published wheel lacks on a CPU.

They are the bookkeeping of a batch, greedy sampling and paged attention. None of them concerns configs, loading or
quantization. vLLM finds this module through the entry point beside it, so worker and server processes get it too.
"""

from unittest import mock

import torch

OPERATIONS = {}


def _operation(function):
    OPERATIONS[function.__name__] = function
    return function


def _requests(idx_mapping, query_start_loc):
    """Yields each request's place in the batch, its row in the engine's tables, and its tokens' slice of the batch."""
    bounds = query_start_loc.tolist()
    for place, row in enumerate(idx_mapping.tolist()):
        yield place, row, slice(bounds[place], bounds[place + 1])


def _length(span):
    return span.stop - span.start


@_operation
def gather_block_table_cpu(block_table, output, idx_mapping, *_):
    output[: len(idx_mapping)] = block_table[idx_mapping]


@_operation
def compute_slot_mapping_cpu(block_table, slots, idx_mapping, query_start_loc, positions, block_size, _, pad_slot_id):
    slots.fill_(pad_slot_id)
    for _, row, span in _requests(idx_mapping, query_start_loc):
        slots[span] = block_table[row, positions[span] // block_size] * block_size + positions[span] % block_size


@_operation
def prepare_prefill_inputs_cpu(input_ids, _, idx_mapping, query_start_loc, all_token_ids, prefill_len, computed):
    for _, row, span in _requests(idx_mapping, query_start_loc):
        if computed[row] < prefill_len[row]:
            input_ids[span] = all_token_ids[row, computed[row] :][: _length(span)]


@_operation
def get_prompt_logprobs_token_ids_cpu(_, query_start_loc, idx_mapping, computed, all_token_ids):
    requests = _requests(idx_mapping, query_start_loc)
    return torch.cat([all_token_ids[row, computed[row] + 1 :][: _length(span)] for _, row, span in requests]).long()


@_operation
def prepare_pos_seq_lens_cpu(idx_mapping, query_start_loc, computed, positions, seq_lens):
    seq_lens.zero_()
    for place, row, span in _requests(idx_mapping, query_start_loc):
        positions[span] = computed[row] + torch.arange(_length(span))
        seq_lens[place] = computed[row] + _length(span)


@_operation
def combine_sampled_and_draft_tokens_cpu(input_ids, idx_mapping, last, query_start_loc, seq_lens, prefill_len, *_):
    for place, row, span in _requests(idx_mapping, query_start_loc):
        if seq_lens[place] > prefill_len[row]:
            input_ids[span.stop - 1] = last[row].item()
    return query_start_loc[1 : len(idx_mapping) + 1].long() - 1


@_operation
def post_update_cpu(idx_mapping, computed, last, _, sampled, num_sampled, __, query_start_loc, all_token_ids, total):
    for place, row, span in _requests(idx_mapping, query_start_loc):
        computed[row] += _length(span)
        if num_sampled[place]:
            last[row] = all_token_ids[row, total[row]] = sampled[place, 0].item()
            total[row] += 1


@_operation
def gumbel_sample_cpu(logits, idx_mapping, temperature, *_):
    assert not temperature[idx_mapping].any(), "the stand-in samples greedily, so pass temperature=0"
    return logits.argmax(-1)


@_operation
def cpu_attn_get_scheduler_metadata(**_):
    return None


@_operation
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, kv_cache_dtype="auto", **__):
    assert kv_cache_dtype == "auto", "the stand-in has no quantized cache"
    is_token = slots >= 0
    blocks, offsets = slots[is_token] // key_cache.shape[2], slots[is_token] % key_cache.shape[2]
    key_cache[blocks, :, offsets] = key[: len(slots)][is_token]
    value_cache[blocks, :, offsets] = value[: len(slots)][is_token]


@_operation
def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, **options):
    is_whole = options["sliding_window"] == -1 or seq_lens.max() < options["sliding_window"]
    assert options["causal"] and is_whole and not options["softcap"], "the stand-in has only plain causal attention"
    for place, length, span in _requests(seq_lens, query_start_loc):
        blocks = options["block_table"][place, : -(-length // key_cache.shape[2])]
        keys, values = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        mask = torch.ones(_length(span), length, dtype=torch.bool).tril(length - _length(span))
        if (sinks := options["s_aux"]) is not None:  # a sink is one more key, with a fixed logit and a value of zero
            keys, values = (torch.nn.functional.pad(each, (0, 0, 0, 1)) for each in (keys, values))
            logits = torch.where(mask, 0.0, -torch.inf).expand(len(sinks), -1, -1)
            mask = torch.cat([logits, sinks.float()[:, None, None].expand(-1, len(mask), 1)], -1)
        operands = (each[None].float() for each in (query[span].transpose(0, 1), keys, values))
        attended = torch.nn.functional.scaled_dot_product_attention(*operands, mask, scale=scale, enable_gqa=True)
        output[span] = attended[0].transpose(0, 1)


def register():
    from vllm import _cpu_ops
    from vllm.platforms.cpu import CpuPlatform

    if _cpu_ops.post_update_cpu is post_update_cpu:
        return
    vars(_cpu_ops).update(OPERATIONS)
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    # vLLM has a model runner that needs no Triton, but on x86 it neither chooses it nor starts without Triton.
    CpuPlatform.uses_standalone_cpu_model_runner = classmethod(lambda cls: True)
    check = CpuPlatform.check_and_update_config

    def check_and_update_config(cls, config):
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            check(config)

    CpuPlatform.check_and_update_config = classmethod(check_and_update_config)
