"""Trains a small network under torch.compile. A CPU cannot follow its kernels, and another card can."""

import torch
from torch import nn

torch.manual_seed(1)
model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.LayerNorm(1024), nn.Linear(1024, 16)).cuda()
compiled = torch.compile(model)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for step in range(1, 11):
    x = torch.randn(128, 256).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        loss = nn.functional.cross_entropy(compiled(x), x[:, :16].argmax(1))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.4f}")
