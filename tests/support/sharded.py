"""Run by torchrun: prints, for each way to combine `compile` with DDP or FSDP2, how far its losses are from eager's."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from orchestrator import compile


def shard(model):
    return fully_shard(model, mesh=mesh)


def shard_blocks(model):
    for block in model:
        shard(block)
    return shard(model)


def losses(*wrappers):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)) for _ in range(2)))
    for wrap in wrappers:
        model = wrap(model)
    optimizer, found = torch.optim.AdamW(model.parameters(), lr=0.05), []
    torch.manual_seed(dist.get_rank())
    for x in (torch.randn(16, 8, requires_grad=True) for _ in range(4)):
        found.append(nn.functional.cross_entropy(model(x), x.argmax(1)))
        optimizer.zero_grad()
        found[-1].backward()
        optimizer.step()
    return torch.stack(found)


dist.init_process_group("gloo")
mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
expected = losses(DistributedDataParallel)
ways = (DistributedDataParallel, compile), (compile, shard), (shard, compile), (shard_blocks, compile)
errors = "".join(f", error {(losses(*way) - expected).abs().max():f}" for way in ways)
print(f"rank {dist.get_rank()}{errors}\n", end="")
dist.barrier()
dist.destroy_process_group()
