"""Release 0.1.0 made the receipts beside this file, which must stay as it is."""

import random
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

tokens = torch.tensor(list(Path(__file__).with_name("data.txt").read_bytes()))
model = nn.Sequential(nn.Embedding(128, 8), nn.Dropout(0.2), nn.Linear(8, 8)).cuda()
optimizer = torch.optim.AdamW(model.parameters(), 0.3)
schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=0, threshold=0.5)
for _ in range(6):
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(tokens[random.randrange(8) :][:8].cuda()).float().square().mean()
    loss.backward()
    schedule.step(loss.item())
    optimizer.step()
    optimizer.zero_grad()
save_file(model.state_dict(), "model.safetensors")
save_file({name: x.bfloat16() for name, x in model.state_dict().items()}, "half.safetensors")
