"""Fine-tunes a small BERT with transformers' Trainer, on padded lines of text.txt."""

import tempfile
from pathlib import Path

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

LENGTH = 96

torch.manual_seed(1)
lines = [line[:LENGTH] for line in Path(__file__).with_name("text.txt").read_bytes().splitlines() if line]
examples = [
    {
        "input_ids": list(line.ljust(LENGTH, b"\0")),
        "attention_mask": [1] * len(line) + [0] * (LENGTH - len(line)),
        "labels": int(b"the" in line),
    }
    for line in lines
]
config = BertConfig(
    vocab_size=256, hidden_size=256, num_hidden_layers=4, num_attention_heads=4, intermediate_size=1024
)
model = BertForSequenceClassification(config)
with tempfile.TemporaryDirectory() as folder:
    settings = TrainingArguments(
        folder,
        max_steps=10,
        bf16=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    Trainer(model, settings, train_dataset=examples).train()
