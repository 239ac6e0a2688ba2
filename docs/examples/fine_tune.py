"""Replicas that share one compile. The loop is the usual one.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 fine_tune.py
"""

import torch
import torch.distributed as dist
from torch import nn

import orchestrator

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 2))
model[0].requires_grad_(False)
fast = orchestrator.compile(model)
replica = nn.parallel.DistributedDataParallel(fast)
optimizer = torch.optim.AdamW(replica.parameters(), lr=0.05)

torch.manual_seed(dist.get_rank())
for _ in range(20):
    x = torch.randn(64, 8)
    loss = nn.functional.cross_entropy(replica(x), (x[:, 0] > 0).long())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"rank {dist.get_rank()}: loss {loss.item():.4f}, weights {model[3].weight.norm().item():.4f}\n", end="")
dist.barrier()
dist.destroy_process_group()
