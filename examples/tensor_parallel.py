"""Train a small model over two processes.

torchrun --nproc-per-node 2 examples/tensor_parallel.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn

import axloom

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 1))
x = torch.randn(64, 32)
y = x[:, :1] * x[:, 1:2]

mesh = axloom.Mesh(model=int(os.environ.get("WORLD_SIZE", 1)))
model = axloom.parallelize(model, x, mesh=mesh, shardings={"0.weight": ("model", None)})
optimiser = torch.optim.AdamW(model.parameters(), lr=1e-2)
for step in range(101):
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()
    if step % 50 == 0 and dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.4f}")
dist.destroy_process_group()
