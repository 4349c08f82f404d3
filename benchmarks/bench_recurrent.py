"""`mutation.recurrent.predict`, set-up included, against a separate stepped run of each mutant."""

from collections.abc import Callable

import pytest
import torch
from torch import Tensor, nn

from benchmarks.conftest import Compare
from dnnfl_fast.mutation import recurrent

WIDTH, STEP_COUNT = 128, 100


class Classifier(nn.Module):
    def __init__(self, rnn: nn.LSTM | nn.GRU) -> None:
        super().__init__()
        self.embedding, self.rnn = nn.Embedding(5000, WIDTH), rnn
        self.head = nn.Linear(WIDTH * (1 + rnn.bidirectional), 10)

    def forward(self, tokens: Tensor) -> Tensor:
        scores: Tensor = self.head(self.rnn(self.embedding(tokens.T))[0][-1])
        return scores


def run_handwritten_loop(model: Classifier, tokens: Tensor) -> Tensor:
    """A minimal loop that exposes the gates: one input product for all steps, and no mutation."""
    rnn, inputs = model.rnn, model.embedding(tokens.T)
    cells = iter(rnn.all_weights)
    for _ in range(rnn.num_layers):
        direction_outputs = []
        for order in (1, -1)[: 1 + rnn.bidirectional]:
            weight, hidden_weight, bias, hidden_bias = next(cells)
            h = c = inputs.new_zeros(len(tokens), WIDTH)
            outputs = []
            for x in nn.functional.linear(inputs, weight, bias).unbind()[::order]:
                y = torch.addmm(hidden_bias, h, hidden_weight.T)
                if isinstance(rnn, nn.LSTM):
                    i, f, g, o = y.add_(x).chunk(4, 1)
                    c = (f.sigmoid_() * c).addcmul_(i.sigmoid_(), g.tanh_())
                    h = o.sigmoid_() * c.tanh()
                else:
                    r, z = y[:, :-WIDTH].add_(x[:, :-WIDTH]).sigmoid_().chunk(2, 1)
                    h = x[:, -WIDTH:].addcmul(r, y[:, -WIDTH:]).tanh_().lerp_(h, z)
                outputs.append(h)
            direction_outputs.append(torch.stack(outputs[::order]))
        inputs = torch.cat(direction_outputs, 2) if rnn.bidirectional else direction_outputs[0]
    scores: Tensor = model.head(inputs[-1])
    return scores


@pytest.mark.parametrize(
    ("kind", "layers", "directions", "count"),
    [
        *((kind, 1, 1, count) for kind in ("LSTM", "GRU") for count in (1, 32, 128)),
        ("LSTM", 1, 2, 32),
        ("LSTM", 2, 1, 32),
        ("LSTM", 2, 2, 32),
    ],
)
def test_predict(
    compare: Compare,
    note: Callable[[str], None],
    kind: str,
    layers: int,
    directions: int,
    count: int,
) -> None:
    torch.manual_seed(0)
    model = Classifier(getattr(nn, kind)(WIDTH, WIDTH, layers, bidirectional=directions == 2))
    tokens = torch.randint(5000, (count, STEP_COUNT))
    mutants = recurrent.sample(model, tokens)
    mutated_copy = mutants[2].apply(model)
    # Every mutant's stepped run costs the same, so a few are timed, and creating them is not timed.
    run_count = 5
    with torch.no_grad():
        torch.testing.assert_close(run_handwritten_loop(model, tokens), model(tokens))
        seconds = compare(
            lambda: recurrent.predict(model, mutants, tokens),
            {
                "hand-written loops": lambda: [
                    run_handwritten_loop(model, tokens) for _ in range(run_count)
                ],
                "mutated copies": lambda: [mutated_copy(tokens) for _ in range(run_count)],
                "torch's unmutated kernel": lambda: [model(tokens) for _ in range(run_count)],
            },
            rounds=5,
        )
    predict_seconds = seconds.pop("dnnfl")
    scale = len(mutants) / run_count / predict_seconds
    ratios = ", ".join(f"{name} {time * scale:.1f}x" for name, time in seconds.items())
    note(f"    {len(mutants)} mutants: {1e3 * predict_seconds:.0f} ms; speed-up: {ratios}")
