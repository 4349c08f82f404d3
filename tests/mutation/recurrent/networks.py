"""Recurrent classifiers, and a naive implementation of the recurrent operators."""

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

KINDS = {
    "lstm": (nn.LSTM, {}),
    "gru": (nn.GRU, {"batch_first": True}),
    "deep lstm": (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
    "deep gru": (nn.GRU, {"num_layers": 3, "bidirectional": True, "bias": False}),
    "projected lstm": (nn.LSTM, {"num_layers": 2, "proj_size": 4}),
}


class SequenceClassifier(nn.Module):
    """Its scores depend on every output and on the whole final state. Token 0 is padding."""

    def __init__(self, kind="lstm", packed=False):
        super().__init__()
        module, settings = KINDS[kind]
        self.packed = packed
        self.embedding = nn.Embedding(12, 5)
        self.rnn = module(5, 6, **settings)
        for weight in self.rnn.parameters():
            nn.init.normal_(weight, std=0.6)
        self.head = nn.LazyLinear(4, bias=False)
        self(torch.ones(1, 2, dtype=torch.long))

    def forward(self, tokens):
        inputs = self.embedding(tokens)
        if self.packed:
            lengths = (tokens != 0).sum(1).cpu()
            outputs, final = self.rnn(pack_padded_sequence(inputs, lengths, True, False))
            outputs = pad_packed_sequence(outputs, batch_first=True)[0]
        elif self.rnn.batch_first:
            outputs, final = self.rnn(inputs)
        else:
            outputs, final = self.rnn(inputs.transpose(0, 1))
            outputs = outputs.transpose(0, 1)
        return self.scores(outputs, final if isinstance(final, tuple) else (final,))

    def scores(self, outputs, final):
        parts = [part.transpose(0, 1).flatten(1) for part in final]
        return self.head(torch.cat([outputs.sum(1), *parts], 1))


def make_tokens(count=9, steps=7):
    generator = torch.Generator().manual_seed(1)
    lengths = torch.randint(1, steps + 1, (count, 1), generator=generator)
    lengths[-1] = steps
    values = torch.randint(1, 12, (count, steps), generator=generator)
    return values * (torch.arange(steps) < lengths)


def compute_naive_scores(model, mutant, inputs):
    """The scores of a mutant that acts at one step."""
    rnn, rows = model.rnn, []
    for row in inputs:
        sequence, finals = model.embedding(row[row != 0] if model.packed else row), []
        for depth in range(rnn.num_layers):
            directions = []
            for reverse in range(1 + rnn.bidirectional):
                is_mutated = (depth, reverse) == (mutant.depth, mutant.reverse)
                outputs, final = _run_naive_cell(
                    rnn, depth, reverse, sequence, mutant if is_mutated else None
                )
                directions.append(outputs)
                finals.append(final)
            sequence = torch.cat(directions, 1)
        final = [torch.stack(part)[:, None] for part in zip(*finals, strict=True)]
        rows.append(model.scores(sequence[None], final))
    return torch.cat(rows)


def _run_naive_cell(rnn, depth, reverse, sequence, mutant):
    def get_weight(name):
        return getattr(rnn, f"{name}_l{depth}{'_reverse' * reverse}", 0)

    def mutate_value(time, name, value, before=None):
        state = name in ("hidden", "cell")
        if not mutant or mutant.time != time or mutant.part not in (name, state and "both"):
            return value
        seeded = torch.Generator().manual_seed(mutant.seed + (name == "cell"))
        noisy = value * (1 + mutant.amount * torch.randn(len(value), generator=seeded))
        return {
            "SC": 0 * value,
            "GC": 0 * value,
            "SR": before,
            "SGF": noisy,
            "GGF": noisy,
            "SPR": value.round(decimals=int(mutant.amount)),
            "GPR": (value * 2**mutant.amount).round() / 2**mutant.amount,
        }[mutant.operator]

    h, c = sequence.new_zeros(rnn.proj_size or 6), sequence.new_zeros(6)
    outputs = [None] * len(sequence)
    for t in sorted(range(len(sequence)), reverse=bool(reverse)):
        x = (get_weight("weight_ih") @ sequence[t] + get_weight("bias_ih")).split(6)
        y = (get_weight("weight_hh") @ h + get_weight("bias_hh")).split(6)
        if isinstance(rnn, nn.LSTM):
            i = mutate_value(t, "input", (x[0] + y[0]).sigmoid())
            f = mutate_value(t, "forget", (x[1] + y[1]).sigmoid())
            g = mutate_value(t, "candidate", (x[2] + y[2]).tanh())
            o = mutate_value(t, "output", (x[3] + y[3]).sigmoid())
            new = o * (f * c + i * g).tanh()
            new = get_weight("weight_hr") @ new if rnn.proj_size else new
            c = mutate_value(t, "cell", f * c + i * g, c)
        else:
            r = mutate_value(t, "reset", (x[0] + y[0]).sigmoid())
            z = mutate_value(t, "update", (x[1] + y[1]).sigmoid())
            new = (1 - z) * mutate_value(t, "candidate", (x[2] + r * y[2]).tanh()) + z * h
        outputs[t] = h = mutate_value(t, "hidden", new, h)
    return torch.stack(outputs), (h, c) if isinstance(rnn, nn.LSTM) else (h,)
