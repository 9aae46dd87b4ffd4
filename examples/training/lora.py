"""Trains LoRA adapters, with peft, on a small Llama whose own weights are frozen in bf16."""

from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(1)
text = torch.tensor(list(Path(__file__).with_name("text.txt").read_bytes()))
config = LlamaConfig(
    vocab_size=256,
    hidden_size=256,
    intermediate_size=768,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
)
adapters = LoraConfig(r=8, lora_alpha=16, lora_dropout=0.05, target_modules=["q_proj", "v_proj"])
model = get_peft_model(LlamaForCausalLM(config).bfloat16(), adapters).cuda()
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-3)
for step in range(1, 11):
    batch = text[torch.randint(len(text) - 128, (4, 1)) + torch.arange(128)].cuda()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.4f}")
