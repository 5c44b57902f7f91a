"""Two gloo ranks on the loopback. They are started once, run every case, and report each one's outcome."""

import copy
import json
import os
import socket
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from training_oracle import OPERAND_SCHEMES, assert_near, expected, make, run, same

import narrowfloat.torch as nft

RANKS = 2
CASES = {}


def case(function):
    CASES[function.__name__] = function


def gather(tensor):
    parts = [torch.empty_like(tensor) for _ in range(RANKS)]
    distributed.all_gather(parts, tensor.contiguous())
    return torch.stack(parts)


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 45), nn.LayerNorm(45), nn.Linear(45, 32))  # 45 rows shard unevenly


def assert_trains_as(wrapped, alone, rank, dtype=torch.float32, tolerance=1e-6):
    """For two steps, the gradients are the mean of those that an unwrapped copy has on each rank."""
    optimizers = [torch.optim.SGD(model.parameters(), 0.5) for model in (wrapped, alone)]
    for step in range(2):
        torch.manual_seed(10 * step + rank)
        x = torch.randn(20 + 13 * rank, 64)
        for model, weights in ((wrapped, None), (alone, {n: p.to(dtype) for n, p in alone.named_parameters()})):
            model.zero_grad()
            torch.manual_seed(step)
            y = model(x) if weights is None else torch.func.functional_call(model, weights, x.to(dtype))
            y.float().square().mean().backward()
        for own in alone.parameters():
            own.grad = gather(own.grad).mean(0)
        found = [getattr(each.grad, "full_tensor", each.grad.clone)() for each in wrapped.parameters()]
        assert found and all(each.any() for each in found)
        assert_near(found, [each.grad for each in alone.parameters()], tolerance)
        for optimizer in optimizers:
            optimizer.step()


@case
def ranks_with_one_seed_draw_different_noise(rank):
    data = make("nvfp4")
    found = run(*data, seed=1)
    assert_near(found, expected(*data, seed=1, rank=rank), 1e-6)
    assert not torch.equal(*gather(found[2]))
    assert same(run(torch.compile(data[0], fullgraph=True, backend="eager"), *data[1:], seed=1), found)


@case
def training_under_ddp(rank):
    for scheme in OPERAND_SCHEMES:
        nft.convert_for_training(model := network(), scheme)
        assert_trains_as(DistributedDataParallel(copy.deepcopy(model)), model, rank)


@case
def training_under_fsdp2(rank):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = distributed.init_device_mesh("cpu", (RANKS,))
    for scheme, dtype in [*((each, torch.float32) for each in OPERAND_SCHEMES), ("nvfp4", torch.bfloat16)]:
        nft.convert_for_training(model := network(), scheme)
        sharded = copy.deepcopy(model)
        for module in (sharded[0], sharded[2], sharded):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
        assert sharded[0].weight.to_local().shape == (23 - rank, 64)
        assert_trains_as(sharded, model, rank, dtype)


@case
def packed_modules_under_ddp(rank):
    """Each rank starts with weights of its own, and has used them. DDP must replace them with rank 0's."""
    for scheme in ("nvfp4", "fp8_row"):
        model, first = network(seed=rank), network(seed=0)
        for each in (model, first):
            nft.quantize_model(each, scheme)
            each(torch.ones(20, 64))
        assert isinstance(model[0], nft.Linear) and len(list(model.parameters())) == 4
        assert_trains_as(DistributedDataParallel(model), first, rank)
        assert same(model.buffers(), first.buffers())


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """For each rank, each case's traceback or None."""
    folder = tmp_path_factory.mktemp("ranks")
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), folder], env=environment) for rank in range(RANKS)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0] * RANKS
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]


@pytest.mark.parametrize("name", CASES)
def test_on_two_ranks(name, failures):
    for own in failures:
        assert own[name] is None, own[name]


def main(rank, folder):
    store = distributed.FileStore(str(folder / "store"), RANKS)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(seconds=60))
    outcomes = dict.fromkeys(CASES)
    for name, function in CASES.items():
        try:
            function(rank)
        except Exception:
            outcomes[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
