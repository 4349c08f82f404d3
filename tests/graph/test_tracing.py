"""A traced graph computes what the model does, and its sites have unique names."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from dnnfl_fast import models
from dnnfl_fast.graph import Graph, Node, Site, Trace, find_unit_groups, select_sites
from dnnfl_fast.graph.calling import call_model
from dnnfl_fast.graph.fusion import fuse_graph, pack_dense_weights
from dnnfl_fast.graph.interception import ForwardInterceptor
from dnnfl_fast.graph.nodes import INPUT, Value
from dnnfl_fast.graph.recorder import sample_activations
from dnnfl_fast.runtime import Executor
from dnnfl_fast.trees import get_tensors
from tests.graph.transformer_models import MODELS, create_model_and_inputs


class Wrapper(nn.Module):
    def __init__(self, forward, **children):
        super().__init__()
        self.step = forward
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, inputs):
        return self.step(self, inputs)


def trace_and_compare(model, inputs):
    """Trace two rows, and assert that the fused graph equals the plain model on all of them."""
    with models.borrowed(model):
        trace = models.trace(model, inputs, all_outputs=True)
        assert trace.fallback_reason is None
        outputs = pack_dense_weights(fuse_graph(trace.graph))(inputs)
        expected = trace.select_outputs(call_model(model, inputs), len(inputs))
    torch.testing.assert_close(
        list(get_tensors(outputs)), list(get_tensors(expected)), atol=1e-4, rtol=1e-4
    )
    return trace


@pytest.mark.parametrize("name", MODELS)
def test_transformer_traced_without_padding_equals_the_model_with_padding(name):
    assert trace_and_compare(*create_model_and_inputs(name)).uses_batch_size


def test_tracing_restores_transformers_mask_skipping():
    from transformers import masking_utils

    is_tracing = masking_utils.is_tracing
    trace_and_compare(*create_model_and_inputs("bert"))
    assert masking_utils.is_tracing is is_tracing


def test_function_sites_are_numbered_alike_with_and_without_padding():
    model, inputs = create_model_and_inputs("gpt2")
    with models.borrowed(model):
        trace = models.trace(model, inputs)
        interceptor = ForwardInterceptor(model, lambda *_: None)
        interceptor.run(inputs)
    assert interceptor.call_counts == trace.call_counts


def test_dense_layer_on_flattened_tokens_is_one_batch_first_node():
    trace = trace_and_compare(*create_model_and_inputs("gpt2"))
    site = trace.sites["transformer.h.0.mlp.c_fc"]
    node = trace.graph.by_id[site.node]
    assert (node.op, node.shape, site.axis) == ("addmm", (33, 64), 2)
    assert trace.sites["transformer.h.0.mlp.act"].channels == 64


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("mask_kind", [None, "causal", "per_head", "padding", "both"])
@pytest.mark.parametrize(
    "options", [{}, {"kdim": 3, "vdim": 3}, {"bias": False}, {"add_bias_kv": True}], ids=str
)
def test_multihead_attention_equals_torchs(options, mask_kind, need_weights):
    def attend(model, tokens):
        masks = {}
        if mask_kind in ("causal", "both"):
            masks = {"attn_mask": torch.ones(4, 4).triu(1).bool(), "is_causal": True}
        if mask_kind == "per_head":
            masks = {"attn_mask": tokens.unflatten(2, (2, 4)).transpose(1, 2).flatten(0, 1)}
        if mask_kind in ("padding", "both"):
            masks["key_padding_mask"] = (tokens[..., 0] > 0) & (torch.arange(4) > 0)
        query = tokens.transpose(0, 1)
        memory = query[..., :3] if "kdim" in options else query
        outputs, weights = model.attention(
            query, memory, memory, need_weights=need_weights, **masks
        )
        return outputs.view(4, -1).view_as(query).transpose(0, 1), weights

    model = Wrapper(attend, attention=nn.MultiheadAttention(8, 2, **options))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    trace = trace_and_compare(model, torch.randn(5, 4, 8))
    assert ("attention.linear#2" in trace.sites) == ("add_bias_kv" not in options)


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ("ff", ["relu#1", "relu#2"]),
        ("mm", ["relu", "relu#2"]),
        ("mfmf", ["relu", "relu.function#1", "relu#2", "relu.function#2"]),
        ("fmfm", ["relu#1", "relu", "relu#2", "relu.module#2"]),
    ],
)
def test_module_and_function_of_one_name_are_numbered_apart(calls, expected):
    def rectify(model, values):
        for call in calls:
            values = (model.relu if call == "m" else F.relu)(values - 0.1)
        return values

    model = Wrapper(rectify, relu=nn.ReLU())
    trace = trace_and_compare(model, torch.randn(5, 4))
    assert list(trace.sites) == expected
    assert [site.kind for site in trace.sites.values()] == [
        "ReLU" if call == "m" else "relu" for call in calls
    ]
    if "m" in calls:
        assert len(select_sites(model, trace, nn.ReLU)) == calls.count("m")


def read_through_view(model, values):
    buffer = torch.zeros(len(values), 4)
    view = buffer[0]
    buffer.copy_(values)
    return values * view.tolist()[0]


@pytest.mark.parametrize(
    ("forward", "falls_back"),
    [
        (lambda _, x: x * torch.arange(3).sum().item(), False),
        (lambda _, x: x * (torch.rand(()) < 2).item(), True),
        (lambda model, x: x * model.dense.bias.sum().item(), True),
        (read_through_view, True),
    ],
)
def test_only_fixed_values_may_be_read_in_python(forward, falls_back):
    with models.borrowed(Wrapper(forward, dense=nn.Linear(4, 4))) as model:
        assert bool(models.trace(model, torch.randn(2, 4)).fallback_reason) == falls_back


def test_model_that_falls_back_has_no_site_of_two_rows_by_chance():
    def forward(model, tokens):
        assert tokens.abs().max() < 1e9
        return model.batch_first(model.tokens_first(tokens.transpose(0, 1)).transpose(0, 1))

    model = Wrapper(forward, tokens_first=nn.Linear(4, 4), batch_first=nn.Linear(4, 4))
    with models.borrowed(model):
        trace = models.trace(model, torch.randn(2, 2, 4))
    assert trace.fallback_reason and list(trace.sites) == ["batch_first"]


def test_graph_built_by_hand_runs_and_has_units():
    model, inputs = nn.Sequential(nn.Linear(4, 3), nn.ReLU()), torch.randn(5, 4)
    with models.borrowed(model):
        weights = {"weight": model[0].weight, "bias": model[0].bias}
        nodes = (
            Node(1, "linear", F.linear, (Value(INPUT),), weights, scope="0", shape=(3,)),
            Node(2, "relu", F.relu, (Value(1),), scope="1", shape=(3,)),
        )
        graph = Graph(nodes, output=2, input_shape=(4,))
        site, outputs = Site("1", (3,), 1, "ReLU", 2, True), graph(inputs[:2])
        samples = {2: sample_activations(outputs)}
        trace = Trace({"1": site}, graph, None, inputs[:2], outputs, samples)
        executor = Executor(model, trace, [site])
        assert executor.fallback_reason is None
        torch.testing.assert_close(executor(inputs), model(inputs))
        [group] = find_unit_groups(model, trace).values()
    assert (group.name, group.channels, group.activation) == ("0", 3, "relu")


@pytest.mark.parametrize("flat_shape", [(-1, 4), (-1, 3, 4)], ids=["tokens", "heads"])
def test_feature_axis_survives_flattening_into_the_batch(flat_shape):
    def forward(model, tokens):
        return model.activation(model.dense(tokens.reshape(flat_shape)).view(len(tokens), 6, 5))

    model = Wrapper(forward, dense=nn.Linear(4, 5), activation=nn.Tanh())
    assert trace_and_compare(model, torch.randn(5, 6, 4)).sites["activation"].channels == 5
