"""Records one training step of a small transformer. Then: pytest --op-replay=step.jsonl"""

import torch

import pytest_opverify

layer = torch.nn.TransformerEncoderLayer(64, nhead=4, dim_feedforward=128, batch_first=True)
model = torch.nn.Sequential(torch.nn.Embedding(100, 64), layer, torch.nn.Linear(64, 100))
optimizer = torch.optim.AdamW(model.parameters())
tokens, labels = torch.randint(100, (2, 4, 16))

with pytest_opverify.record("step.jsonl"):
    loss = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())
    loss.backward()
    optimizer.step()
