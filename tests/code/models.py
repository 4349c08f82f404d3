"""A small recurrent model of source code, and methods for it to read."""

import re
import zlib

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

SOURCES = [
    f"int f{n}(int count) {{ int sum = {n}; {'sum += count; ' * (n % 4)}return sum * {n % 7}; }}"
    for n in range(40)
]


class Namer(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.rnn = nn.Embedding(200, 8), nn.GRU(8, 12, batch_first=True)
        self.head = nn.Linear(12, 5, bias=False)
        nn.init.normal_(self.rnn.weight_hh_l0, std=0.8)

    def encode(self, sources):
        words = (re.findall(r"\w+|\S", source) for source in sources)
        rows = [torch.tensor([1 + zlib.crc32(w.encode()) % 199 for w in row]) for row in words]
        return pad_sequence(rows, batch_first=True)

    def forward(self, tokens):
        packed = pack_padded_sequence(
            self.embedding(tokens), (tokens > 0).sum(1).cpu(), True, False
        )
        return self.head(self.rnn(packed)[1][0])
