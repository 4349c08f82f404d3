import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from dnnfl_fast import InputError, models, mutation
from dnnfl_fast.graph import convolutions
from dnnfl_fast.graph.units import get_model_state
from dnnfl_fast.mutation import units_of
from dnnfl_fast.runtime import Edit, Evaluator, batching, plans
from tests.mutation import networks
from tests.mutation.networks import NETWORKS, build_network, make_images


def evaluate_changes(model, changes, inputs, *reduce):
    with models.borrowed(model):
        evaluator = Evaluator(model, models.trace(model, inputs))
        return evaluator(changes, inputs, *reduce), evaluator.original.fallback_reason


def assert_matches_edited_copies(model, changes, inputs):
    actual, fallback_reason = evaluate_changes(model, changes, inputs)
    for change, logits in zip(changes, actual, strict=True):
        with torch.no_grad():
            expected = change.apply(model)(inputs)
        torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4, msg=f"{change}")
    return fallback_reason


@pytest.mark.parametrize("factory", NETWORKS)
def test_logits_are_those_of_the_mutated_copies(factory, device):
    model, inputs = build_network(factory).to(device), make_images(7).to(device)
    mutants = mutation.sample(model, inputs, 48) + mutation.sample(model, inputs, 12, ratio=0.5)
    for operator in ("LD", "LA", "AFR"):
        if operator == "AFR" or factory not in (networks.Computed, networks.Tokens):
            mutants += dict.fromkeys(mutation.sample(model, inputs, 9, operators=operator))
    fallback_reason = assert_matches_edited_copies(
        model, [m.create_intervention(get_model_state(model)) for m in mutants], inputs
    )
    assert bool(fallback_reason) == (factory is networks.Untraceable)


@pytest.mark.parametrize("factory", NETWORKS)
def test_edit_of_each_role_matches_edited_copy(factory):
    model, inputs = build_network(factory), make_images(5)
    with models.borrowed(model):
        layers = units_of(model, models.trace(model, inputs)).values()
    edits = [
        Edit.of(layer, units, **{role: torch.rand(len(units), *tensor.shape[1:]) / 4 + 0.01})
        for layer in layers
        for role, tensor in layer.tensors.items()
        for units in ([1], [4, 0])
    ]
    assert_matches_edited_copies(model, edits, inputs)


@pytest.mark.parametrize("damage", [1e9, float("inf"), float("nan")])
@pytest.mark.parametrize("factory", [networks.create_mlp, networks.create_resnet])
def test_an_edit_that_repairs_a_huge_or_nonfinite_unit_is_exact(factory, damage):
    healthy, inputs = build_network(factory), make_images(6)
    key = next(key for key in healthy.state_dict() if key.endswith("bias"))
    damaged = Edit((2,), {key: torch.tensor([damage])}).apply(healthy)
    repair = Edit((2,), {key: healthy.state_dict()[key][2:3]})
    torch.testing.assert_close(evaluate_changes(damaged, [repair], inputs)[0][0], healthy(inputs))


class NanHidingConvolution(convolutions.Convolution):
    activations = (F.relu,)
    hides_nan = convolutions.Cudnn.hides_nan

    def run(self, inputs, residual):
        result = super().run(inputs, residual)
        return result.fmax(torch.zeros(())) if self.activation else result


def test_nan_is_reported_despite_fused_relu(monkeypatch):
    monkeypatch.setattr(
        convolutions, "create_convolution", lambda kwargs, *_: NanHidingConvolution(kwargs)
    )
    model, inputs = build_network(networks.create_resnet), make_images(4)
    inputs[1, 0, 0, 0] = torch.nan
    edits = [Edit((2,), {"0.1.bias": torch.tensor([value])}) for value in (torch.nan, 1.0)]
    with models.borrowed(model):
        evaluator = Evaluator(model, models.trace(model, make_images(2)))
        actual = evaluator([*edits, None], inputs)
    expected = [each(inputs) for each in (*(edit.apply(model) for edit in edits), model)]
    assert not evaluator.original.fallback_reason and expected[0].isnan().all()
    torch.testing.assert_close(actual, torch.stack(expected), equal_nan=True, rtol=1e-4, atol=1e-4)


def test_small_tensor_limit_does_not_change_results(monkeypatch):
    monkeypatch.setitem(vars(batching.MAX_TENSOR), "cpu", 2000)
    model, inputs = build_network(networks.create_resnet), make_images(11)
    changes = [
        m.create_intervention(get_model_state(model)) for m in mutation.sample(model, inputs, 40)
    ]
    assert_matches_edited_copies(model, changes, inputs)
    logits, _ = evaluate_changes(model, changes, inputs)
    labels = torch.arange(11) % 5
    label_logits, _ = evaluate_changes(
        model, changes, inputs, lambda z, rows: z.gather(1, labels[rows, None])
    )
    assert torch.equal(label_logits[..., 0], logits[:, torch.arange(11), labels])


class SynchronizationLog(TorchDispatchMode):
    """Records the operators that would read a GPU's values on the host."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        indices = args[1] if name in ("index", "index_put", "index_put_") else ()
        has_mask = any(index is not None and index.dtype == torch.bool for index in indices)
        if has_mask or name in ("_local_scalar_dense", "nonzero", "unique_consecutive", "equal"):
            self.operators.append(name)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("factory", [networks.create_mlp, networks.create_resnet, networks.Reused])
@pytest.mark.parametrize("max_elements", [2000, 1 << 24])
def test_asynchronous_plans_give_the_same_logits_without_reads(factory, max_elements, monkeypatch):
    monkeypatch.setattr(plans, "is_asynchronous", lambda device: True)
    monkeypatch.setitem(vars(batching.MAX_TENSOR), "cpu", max_elements)
    model, inputs = build_network(factory), make_images(7)
    operators = [name for name in mutation.OPERATORS if name not in ("LD", "LA")]
    mutants = mutation.sample(model, inputs, 36, operators=operators)
    assert_matches_edited_copies(
        model, [mutant.create_intervention(get_model_state(model)) for mutant in mutants], inputs
    )
    with models.borrowed(model):
        predictor = mutation.Predictor(model, models.trace(model, inputs))
        with SynchronizationLog() as log:
            predictor(mutants, inputs)
    assert log.operators == []


def test_inputs_with_unchanged_activations_are_skipped():
    model, inputs = build_network(networks.create_mlp), make_images(40)
    doubled = {key: 2 * model.state_dict()[key][3:4] for key in ("1.weight", "1.bias")}
    seen = []
    evaluate_changes(model, [Edit((3,), doubled)], inputs, lambda z, rows: seen.append(rows) or z)
    active = model[:3](inputs)[:, 3].nonzero().flatten().tolist()
    assert 0 < len(active) < 40
    assert active in [rows.tolist() for rows in seen]


def test_evaluator_frees_weight_copies_without_garbage_collection():
    model, inputs = build_network(networks.Reused), make_images(2)
    changes = [
        m.create_intervention(get_model_state(model)) for m in mutation.sample(model, inputs, 10)
    ]
    gc.disable()
    try:
        with models.borrowed(model):
            evaluator = Evaluator(model, models.trace(model, inputs))
            evaluator(changes, inputs)
            graphs = weakref.ref(evaluator._graphs)
            del evaluator
            assert graphs() is None
    finally:
        gc.enable()


def test_inputs_of_another_shape_than_the_traced_one_still_work():
    model, larger = build_network(networks.create_resnet), torch.randn(3, 3, 12, 12)
    edit = Edit((0,), {"2.a.1.weight": torch.zeros(1)})
    with models.borrowed(model):
        actual = Evaluator(model, models.trace(model, make_images(2)))([edit], larger)
    torch.testing.assert_close(actual[0], edit.apply(model)(larger))


def test_layer_includes_only_its_exclusive_normalization():
    model = build_network(networks.Reused)
    with models.borrowed(model):
        layers = units_of(model, models.trace(model, make_images(2)))
    assert [(x.name, x.norm, x.channels, len(x.nodes)) for x in layers.values()] == [
        ("stem.0", "stem.1", 8, 1),
        ("twice.0", "twice.1", 8, 2),
        ("one", None, 8, 2),
        ("third", None, 8, 1),
        ("head.2", None, 5, 1),
    ]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (Edit((0,), {"wieght": torch.zeros(1, 4)}), "unknown state_dict key 'wieght'"),
        (Edit((3,), {"bias": torch.zeros(1)}), "has no unit 3"),
        (Edit((-1,), {"bias": torch.zeros(1)}), "has no unit -1"),
        (Edit((0,), {"weight": torch.zeros(4)}), r"must have shape \(1, 4\)"),
        (Edit((1, 1), {"bias": torch.zeros(2)}), "distinct units"),
    ],
)
def test_invalid_edit_is_rejected(edit, message):
    with pytest.raises(InputError, match=message):
        edit.apply(nn.Linear(4, 3))
    with pytest.raises(InputError, match=message):
        evaluate_changes(nn.Linear(4, 3), [edit], torch.ones(2, 4))
