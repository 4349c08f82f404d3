"""The derivatives of the loss with respect to each unit's gain and offset, from one backward pass.

In a trained model they sum to about zero over the inputs. Rao's score test measures how far they
do not, with no normalization layer and no trial.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast.diagnosis.alignment import Alignment, compute_alignment, sum_products
from dnnfl_fast.diagnosis.cases import Cases, is_classifier
from dnnfl_fast.diagnosis.trial_losses import BrierLoss
from dnnfl_fast.errors import is_out_of_memory
from dnnfl_fast.graph import Graph, Node
from dnnfl_fast.graph.nodes import INPUT, Schedule
from dnnfl_fast.graph.scores import floor_masked_scores
from dnnfl_fast.graph.units import UnitGroup
from dnnfl_fast.harness import Harness
from dnnfl_fast.runtime import BatchPlanner
from dnnfl_fast.runtime.gradients import enable_recurrent_gradients
from dnnfl_fast.tasks import Classification
from dnnfl_fast.trees import Tensors, get_tensors, map_tensors

_TINY = 1e-30
# The positions, over all inputs, that estimate the correlations between units.
_ALIGNMENT_ROW_COUNT = 8192


@dataclass(frozen=True, eq=False)
class Sensitivity:
    """Sums over the inputs for one layer, with a column per unit.

    For one input, with a unit's activation h and the loss's gradient g at each position, the
    derivative of the gain is a = Σgh, and that of the offset is b = Σg.
    """

    loss_sums: Tensor
    """Of a, b, a², ab and b²."""
    margin_sums: Tensor
    """The same, with each input's gradient scaled to unit norm at the outputs."""
    moments: Tensor
    """Of the means over positions of h, h² and the scaled g²."""
    input_count: int
    alignment: Alignment | None

    @cached_property
    def mean(self) -> Tensor:
        return self.moments[0] / self.input_count

    @cached_property
    def std(self) -> Tensor:
        return (self.moments[1] / self.input_count - self.mean**2).clamp(min=0).sqrt()

    @cached_property
    def gradient_rms(self) -> Tensor:
        """How strongly the outputs depend on each unit."""
        return (self.moments[2] / self.input_count).sqrt()

    def compute_score_statistics(self) -> Tensor:
        """Return mᵀS⁻¹m for (a, b), which is χ² with two degrees of freedom in a trained model."""
        a, b, aa, ab, bb = self.loss_sums
        # The ridge keeps it finite where a is proportional to b, as for a constant unit.
        determinant = 1.001 * aa * bb - ab**2
        statistics: Tensor = (a**2 * bb - 2 * a * b * ab + b**2 * aa) / determinant
        return statistics.nan_to_num(0, 0, 0)

    def compute_gain_z_scores(self) -> Tensor:
        """Return the evidence, in standard errors, that scaling each unit down lowers the loss."""
        return (self.loss_sums[0] / self.loss_sums[2].sqrt()).nan_to_num(0, 0, 0)

    def compute_contributions(self) -> Tensor:
        """Return the evidence, in standard errors, that each unit's variation favors the target."""
        totals, squares = self._sum_contributions()
        return (totals / squares.sqrt()).nan_to_num(0, 0, 0)

    def compute_pooled_contribution(self) -> float:
        """`compute_contributions` for the whole layer, as if its units were independent."""
        totals, squares = self._sum_contributions()
        return float((totals.sum() / squares.sum().sqrt()).nan_to_num(0, 0, 0))

    def _sum_contributions(self) -> tuple[Tensor, Tensor]:
        """Return the sum of -Σg(h - mean), and that of its square."""
        a, b, aa, ab, bb = self.margin_sums
        squares = aa - 2 * self.mean * ab + self.mean**2 * bb
        return self.mean * b - a, squares.clamp(min=aa * 1e-6)


def measure_sensitivities(
    harness: Harness, layers: Mapping[str, UnitGroup], cases: Cases
) -> dict[str, Sensitivity]:
    """Differentiate the loss on `cases` through the traced graph, and note it if that fails.

    Without a differentiable loss, the `loss_sums` are 0, and the model's own outputs are the
    targets.
    """
    graph = harness.trace.graph.prune()
    nodes = {name: node for name in layers if (node := _find_activation(graph, layers[name]))}
    temperature = 1.0 if cases.classes is None else BrierLoss(cases).temperature

    def run_batch(start: int, stop: int) -> dict[str, tuple[Tensor, Tensor]]:
        part, ids = cases[start:stop], {node.id for node in nodes.values()}
        values = {INPUT: map_tensors(_convert_layout, part.inputs)}
        with torch.enable_grad(), enable_recurrent_gradients(harness.model):
            for node in Schedule(graph.nodes, [graph.output, *ids]).run(values, len(part)):
                if node.id in ids:
                    values[node.id].requires_grad_()  # type: ignore[union-attr]
            objective, weights = _compute_objective(
                harness, part, values[graph.output], temperature
            )
            activations = [get_tensors(values[node.id])[0] for node in nodes.values()]
            gradients = torch.autograd.grad(objective, activations, materialize_grads=True)
        row_count = -(-_ALIGNMENT_ROW_COUNT * len(part) // len(cases))
        return {
            name: _sum_derivatives(activation.detach(), gradient, node.axis, weights, row_count)
            for (name, node), activation, gradient in zip(
                nodes.items(), activations, gradients, strict=True
            )
        }

    totals: dict[str, tuple[Tensor, Tensor]] = {}
    planner = BatchPlanner.for_backward_pass(harness.trace)
    try:
        for sums in planner.run_batches(len(cases), run_batch) if nodes else ():
            for name, (derivatives, products) in sums.items():
                previous = totals.get(name, (0, 0))
                totals[name] = derivatives + previous[0], products + previous[1]
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        if is_out_of_memory(error):
            raise
        harness.notes["gradients"] = "not examined: the model cannot be differentiated"
        return {}
    return {
        name: Sensitivity(  # type: ignore[call-arg]
            *derivatives.cpu().split([5, 5, 3]), len(cases), compute_alignment(products)
        )
        for name, (derivatives, products) in totals.items()
    }


def _find_activation(graph: Graph, layer: UnitGroup) -> Node | None:
    """Return the node of the units' outputs, after any activation that keeps their shape."""
    if (node := graph.by_id.get(layer.outputs[0])) is None or not node.shape:
        return None
    if layer.activation and (following := graph.consumers[node.id][0]).shape == node.shape:
        node = following
    return node if node.shape and node.shape[node.axis - 1] == layer.channels else None


def _convert_layout(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _compute_objective(
    harness: Harness, cases: Cases, outputs: Tensors, temperature: float
) -> tuple[Tensor, Tensor]:
    """Return a sum whose gradient has about unit norm for each input, and the loss's own norms."""
    if isinstance(task := harness.task, Classification) and is_classifier(harness):
        logits = floor_masked_scores(task.compute_logits(outputs)) / temperature
        classes = logits.argmax(1) if cases.classes is None else cases.classes
        is_expected = F.one_hot(classes, logits.shape[1]).bool()
        # The cross-entropy is softplus of this, whose gradient would round to 0 in float32.
        deficits = logits.masked_fill(is_expected, -torch.inf).logsumexp(1) - logits[is_expected]
        return deficits.sum(), deficits.detach().sigmoid() * (cases.classes is not None)
    tensors = [tensor for tensor in get_tensors(outputs) if tensor.requires_grad]
    oracle = cases.oracle
    losses = oracle.compute_loss(cases.inputs, outputs, cases.targets) if oracle else None
    if has_loss := losses is not None and losses.requires_grad:
        assert losses is not None
        gradients = list(torch.autograd.grad(losses.sum(), tensors, materialize_grads=True))
    else:
        gradients = [tensor.detach().mean(0) - tensor.detach() for tensor in tensors]
    rows = [gradient.reshape(len(cases), -1).float().nan_to_num(0, 0, 0) for gradient in gradients]
    norms = torch.stack([row.norm(dim=1) for row in rows]).norm(dim=0)
    terms = [(t.reshape(row.shape) * row).sum(1) for t, row in zip(tensors, rows, strict=True)]
    return (torch.stack(terms) / norms.clamp(min=_TINY)).sum(), norms * has_loss


def _sum_derivatives(
    activations: Tensor, gradients: Tensor, axis: int, weights: Tensor, row_count: int
) -> tuple[Tensor, Tensor]:
    """Return the rows of a `Sensitivity`, stacked, and `sum_products` for `row_count` positions."""
    h, g = (
        tensor.movedim(axis, -1).reshape(len(tensor), -1, tensor.shape[axis]).float()
        for tensor in (activations, gradients)
    )
    derivatives = torch.stack([(g * h).sum(1), g.sum(1)]).double().nan_to_num(0, 0, 0)
    rows = [
        row
        for a, b in (derivatives * weights[:, None], derivatives)
        for row in (a, b, a * a, a * b, b * b)
    ]
    moments = [h.mean(1), h.square().mean(1), g.square().mean(1)]
    sums = torch.stack([*rows, *(moment.double() for moment in moments)]).sum(1)
    return sums, sum_products(h.flatten(0, 1), g.flatten(0, 1), row_count)
