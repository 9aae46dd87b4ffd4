"""An ordinary script, of which the demo holds a real card's receipt: one attention block learns this file."""

from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

WIDTH, CONTEXT = 64, 32

torch.manual_seed(1)
text = torch.tensor(list(Path(__file__).read_bytes()))
tokens, qkv, head = nn.Embedding(256, WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 256)
model = nn.ModuleList([tokens, qkv, head]).cuda()
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
for _ in range(5):
    batch = text[torch.randint(len(text) - CONTEXT, (8, 1, 1)) + torch.arange(CONTEXT + 1)].cuda()
    with torch.autocast("cuda", torch.bfloat16):
        x = tokens(batch[..., :-1])
        q, k, v = qkv(x).chunk(3, -1)
        x = x + functional.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True)
        loss = functional.cross_entropy(head(x).flatten(0, 2), batch[..., 1:].flatten())
    torch.autograd.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
