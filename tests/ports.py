"""One small GPT in many spellings, with faults that can be planted in a block."""

import torch
from torch import nn
from torch.nn import functional as F

WIDTH, HEADS, VOCABULARY, LENGTH = 24, 3, 50, 7
IDS = torch.arange(2 * LENGTH).view(2, LENGTH) * 3
ATTENTIONS = ("separate", "fused", "by head", "loose", "mha", "einsum", "keys first", "conv")


class Transposed(nn.Module):
    """A linear layer that keeps its weight as inputs by outputs, as GPT-2's `Conv1D` does."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.w = nn.Parameter(torch.randn(inputs, outputs) / inputs**0.5)
        self.b = nn.Parameter(torch.randn(outputs) / 10)

    def forward(self, x):
        return torch.addmm(self.b, x.flatten(0, -2), self.w).unflatten(0, x.shape[:-1])


class Attention(nn.Module):
    def __init__(self, style, fault):
        super().__init__()
        self.style, self.fault = style, fault
        if style == "mha":
            self.mha = nn.MultiheadAttention(WIDTH, HEADS)
            return
        self.out = nn.Linear(WIDTH, WIDTH)
        if style in ("fused", "by head"):
            self.qkv = (Transposed if style == "fused" else nn.Linear)(WIDTH, 3 * WIDTH)
        elif style == "conv":
            self.qkv = nn.Conv1d(WIDTH, 3 * WIDTH, 1)
        elif style == "loose":
            self.w = nn.Parameter(torch.randn(3, WIDTH, WIDTH) / 5)
            self.bq, self.bk, self.bv = (nn.Parameter(torch.randn(WIDTH) / 9) for _ in range(3))
        else:
            self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def project(self, x):
        if self.style == "by head":
            return self.qkv(x).unflatten(-1, (HEADS, 3, -1)).permute(3, 0, 2, 1, 4)
        if self.style == "fused" and self.fault == "scrambled":
            parts = self.qkv(x).reshape(3, *x.shape)
        elif self.style == "fused":
            parts = self.qkv(x).split(WIDTH, -1)
        elif self.style == "conv":
            parts = [part.mT for part in self.qkv(x.mT).chunk(3, 1)]
        elif self.style == "loose":
            parts = F.linear(x, self.w.flatten(0, 1), torch.cat([self.bq, self.bk, self.bv]))
            parts = [parts[..., at * WIDTH : (at + 1) * WIDTH] for at in range(3)]
        elif self.style == "keys first":
            parts = [self.v(x), self.k(x), self.q(x)][::-1]
        else:
            parts = self.q(x), self.k(x), self.v(x)
        return [part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts]

    def forward(self, x):
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device)
        future = future.triu(2 if self.fault == "mask" else 1)
        if self.style == "mha":
            x = x.transpose(0, 1)
            return self.mha(x, x, x, attn_mask=future)[0].transpose(0, 1)
        q, k, v = self.project(x)
        scale = 1 if self.fault == "scale" else q.shape[-1] ** -0.5
        if self.style == "einsum":
            scores = torch.einsum("bhjd,bhid->bhij", k, q).masked_fill(future, -torch.inf) * scale
            y = torch.einsum("bhjd,bhij->bhid", v, scores.softmax(-1))
        elif self.style == "keys first":
            y = (v.mT @ (k @ q.mT * scale).masked_fill(future.T, -torch.inf).softmax(-2)).mT
        elif self.style == "separate":
            scores = (q @ k.mT * scale).masked_fill(future, -torch.inf)
            y = scores.softmax(-2 if self.fault == "softmax" else -1) @ v
        else:
            y = F.scaled_dot_product_attention(q, k, v, ~future, scale=scale)
        if self.fault == "across":
            return self.out(y.permute(2, 0, 1, 3).reshape(x.shape))
        return self.out((y if self.fault == "reshape" else y.transpose(1, 2)).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, style, fault):
        super().__init__()
        self.fault, self.is_fused = fault, style in ("fused", "by head")
        self.norm1, self.attn = nn.LayerNorm(WIDTH), Attention(style, fault)
        self.norm2 = nn.LayerNorm(WIDTH, eps=1e-2 if fault == "epsilon" else 1e-5)
        if self.is_fused:
            self.up_gate = nn.Linear(WIDTH, 80)
        else:
            self.gate, self.up = nn.Linear(WIDTH, 40), nn.Linear(WIDTH, 40)
        self.down, self.drop = nn.Linear(40, WIDTH), nn.Dropout(0.5)

    def forward(self, x):
        x = self.attn(self.norm1(x)) + (0 if self.fault == "skip" else x)
        y = self.norm2(x)
        up, gate = self.up_gate(y).chunk(2, -1) if self.is_fused else (self.up(y), self.gate(y))
        gate = F.gelu(gate) if self.fault == "activation" else gate * gate.sigmoid()
        return x + self.drop(self.down(gate * up))


class GPT(nn.Module):
    """The fault is in the block `blocks.1`."""

    def __init__(self, style="separate", fault=None, depth=3):
        super().__init__()
        self.tokens, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.LayerNorm(WIDTH)
        self.positions = nn.Embedding(VOCABULARY, WIDTH)  # The same shape as the tokens' table.
        if style in ("loose", "mha"):
            del self.positions
            self.positions = nn.Parameter(torch.randn(1, VOCABULARY, WIDTH))
        blocks = (Block(style, fault if at == 1 else None) for at in range(depth))
        self.blocks, self.head = nn.Sequential(*blocks), nn.Linear(WIDTH, VOCABULARY)
        for weight in self.parameters():
            if weight.ndim == 1:
                weight.data += torch.randn_like(weight) / 5

    def forward(self, ids):
        if isinstance(self.positions, nn.Parameter):
            positions = self.positions[:, : ids.shape[1]]
        else:
            positions = self.positions(torch.arange(ids.shape[1], device=ids.device))
        return self.head(self.norm(self.blocks(positions + self.tokens(ids))))
