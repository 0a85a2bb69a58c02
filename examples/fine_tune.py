"""Fine-tune a small Llama with Hugging Face's Trainer over two processes, then generate and save.

torchrun --nproc-per-node 2 examples/fine_tune.py FOLDER
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import axloom

folder = sys.argv[1] if len(sys.argv) > 1 else "fine-tuned"
torch.manual_seed(0)
sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2))  # Or from_pretrained(...).
# Each text counts upwards, and they differ in length.
texts = [{"input_ids": torch.arange(n % 31, n % 31 + 8 + n % 25) + 3} for n in range(400)]


def padded(examples):
    rows = [example["input_ids"] for example in examples]
    labels = pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(0), "attention_mask": (labels >= 0).long(), "labels": labels}


mesh = axloom.Mesh(model=int(os.environ.get("WORLD_SIZE", 1)))
shardings = {"*.q_proj.weight": ("model", None), "*.up_proj.weight": ("model", None)}
axloom.parallelize(model, kwargs=padded(texts[:8]), mesh=mesh, shardings=shardings)

settings = {"num_train_epochs": 1, "learning_rate": 1e-2, "logging_steps": 10, "use_cpu": True}
Trainer(model, TrainingArguments(folder, **settings), padded, texts).train()

tokens = model.eval().generate(torch.tensor([[10, 11, 12]]), max_new_tokens=8)
model.save_pretrained(folder)
if dist.get_rank() == 0:
    print("generated:", tokens[0].tolist())
dist.destroy_process_group()
