"""Tracing a model: a real forward pass becomes a graph with named sites."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from dnnfl_fast.errors import InputError
from dnnfl_fast.graph import passes
from dnnfl_fast.graph.calling import (
    flatten_outputs,
    get_main_output,
    restore_batch_dimension,
    wrap_model_errors,
)
from dnnfl_fast.graph.nodes import INPUT, Graph, Node, Site, Value
from dnnfl_fast.graph.recorder import GraphRecorder
from dnnfl_fast.graph.state import StateSnapshot
from dnnfl_fast.trees import (
    Tensors,
    TensorTree,
    concatenate_rows,
    describe_tensors,
    flatten_structure,
    get_row_shape,
    map_tensors,
)


@dataclass(frozen=True, eq=False)
class Trace:
    """A model's graph and sites, with the inputs and outputs of the pass that recorded them."""

    sites: dict[str, Site]
    graph: Graph
    fallback_reason: str | None
    """Why the graph describes only the traced pass and must not be run in the model's place."""
    inputs: Tensors
    outputs: Tensors
    samples: dict[int, Tensor]
    """A sample of each site's activations, by node, to check a faster version against."""
    folded: frozenset[Tensor] = frozenset()
    """The constants from which some of the graph's own were computed, such as unmasked weights."""
    call_counts: Mapping[str, int] = field(default_factory=dict)
    """How often one pass calls each module and function, by its site name without `#N`."""
    uses_batch_size: bool = False
    """Whether the model may do something else for a batch size that was not traced."""
    batch_size_checks: dict[int, bool] = field(default_factory=dict)
    """By each batch size at which a runner has compared them, whether graph and model agree."""

    output_path: str = ""
    """Where `outputs` lies in what the model returns, if it is a single tensor."""
    unfolded_nodes: tuple[Node, ...] = ()
    """The nodes before constant folding, with the same ids as in `graph`."""

    @property
    def classes(self) -> int:
        """The number of classes that the model scores; 0 if it is not a classifier."""
        shape = get_row_shape(self.outputs)
        return shape[0] if isinstance(shape, tuple) and len(shape) == 1 and shape[0] > 1 else 0

    def count_classes(self) -> int:
        """`classes`. Raises InputError if the model is not a classifier."""
        if not self.classes:
            raise InputError(
                "this analysis needs a score for each of two or more classes, but for 2 inputs the "
                f"model returns {describe_tensors(self.outputs)}"
            )
        return self.classes

    def accepts(self, inputs: Tensors) -> bool:
        """Whether each row of `inputs` has the traced shape."""
        return get_row_shape(inputs) == get_row_shape(self.inputs)

    def select_outputs(self, output: Any, row_count: int) -> Tensors:
        """The tensors of the model's raw `output` that correspond to `outputs`."""
        tensors = flatten_structure(output).tensors

        def select_tensor(path: str, traced: Tensor) -> Tensor:
            if path not in tensors:
                raise InputError(f"the model returns {path or 'a tensor'} for some batches only")
            return restore_batch_dimension(tensors[path], row_count, traced.shape[1:])

        if isinstance(self.outputs, Tensor):
            return select_tensor(self.output_path, self.outputs)
        selected = {
            path: select_tensor(path, traced) for path, traced in self.outputs.tensors.items()
        }
        return TensorTree(selected, self.outputs.structure)

    def keep_main_output(self) -> "Trace":
        """The same trace with only the main output, such as the `logits`."""
        if isinstance(self.outputs, Tensor):
            return self
        main = get_main_output(self.outputs)
        paths = [path for path, tensor in self.outputs.tensors.items() if tensor is main]
        value = self.graph.by_id[self.graph.output].kwargs.get(paths[0]) if paths else None
        if not isinstance(value, Value):
            raise InputError(
                "this analysis needs a single main output, but the model returns "
                f"{describe_tensors(self.outputs)}"
            )
        graph = Graph(self.graph.nodes[:-1], value.id, self.graph.input_shape)
        return dataclasses.replace(self, graph=graph, outputs=main, output_path=paths[0])


def trace(model: nn.Module, examples: Tensors, all_outputs: bool = False) -> Trace:
    """Record a forward pass on two examples, and another on three if the batch size may matter.

    Args:
        model: A borrowed model.
        examples: One or more inputs, on the model's device and in its dtype.
        all_outputs: Keep every output that has a row per input, not only the main one.

    Returns:
        The trace. If its graph cannot replace the model, `fallback_reason` says why.
    """
    first = examples[:1]
    flipped = map_tensors(lambda t: t.flip(-1) if t.is_floating_point() else t, first)
    inputs = concatenate_rows([first, examples[1:2] if len(examples) > 1 else flipped])
    recorder, initial_state = GraphRecorder(model, 2), StateSnapshot(model)
    with wrap_model_errors(inputs):
        output = recorder.run(inputs)
    tree = flatten_outputs(output, 2)
    output_ids = {path: recorder.value_ids.get(tensor) for path, tensor in tree.tensors.items()}
    reason = recorder.fallback_reason or recorder.describe_hidden_write(output_ids.values())
    if None in output_ids.values():
        reason = reason or "its output does not come from torch operations"

    # Where some values are not batch-first, another's first dimension may be 2 by chance.
    nodes = recorder.nodes
    uses_batch_size = recorder.has_read_sizes or any(map(passes.may_select_rows, nodes))
    if uses_batch_size or (not reason and initial_state.find_changed_names()):
        nodes, second_reason = _generalize_nodes(model, nodes, concatenate_rows([inputs, first]))
        reason = reason or second_reason
    if reason:
        initial_state.restore()

    # Such as a recurrent layer's last state, whose first dimension was 2 by chance.
    rowless_ids = {node.id for node in nodes if node.shape is None}
    tensors = {path: t for path, t in tree.tensors.items() if output_ids[path] not in rowless_ids}
    tree = dataclasses.replace(tree, tensors=tensors or tree.tensors)
    outputs: Tensors = tree
    if len(tree.tensors) == 1:
        [(output_path, outputs)] = tree.tensors.items()
        output_id = output_ids[output_path] or INPUT
    else:
        nodes = [*nodes, recorder.create_output_node(output, tree)]
        output_path, output_id = "", nodes[-1].id

    input_shape = tuple(inputs.shape[1:]) if isinstance(inputs, Tensor) else ()
    site_ids = {site.node for site in recorder.sites.values()}
    unfolded = Graph(tuple(nodes), output_id, input_shape)
    unfolded = passes.unflatten_addmm(unfolded, {output_id, *site_ids})
    reason = reason or recorder.describe_batch_reduction(unfolded)
    graph = unfolded if reason else passes.fold_constants(unfolded)
    folded_nodes = (node for node in unfolded.nodes if node.id not in graph.by_id)
    folded_leaves = (leaf for node in folded_nodes for leaf in node.list_leaves())
    sites = {
        name: site
        for name, site in recorder.sites.items()
        if site.node == INPUT or (site.node in graph.by_id and site.node not in rowless_ids)
    }
    result = Trace(
        sites,
        graph,
        reason,
        inputs,
        outputs,
        recorder.samples,
        folded=frozenset(leaf for leaf in folded_leaves if isinstance(leaf, Tensor)),
        call_counts=recorder.call_counts,
        uses_batch_size=uses_batch_size,
        output_path=output_path,
        unfolded_nodes=unfolded.nodes,
    )
    return result if all_outputs else result.keep_main_output()


def _generalize_nodes(
    model: nn.Module, nodes: list[Node], inputs: Tensors
) -> tuple[list[Node], str | None]:
    """Generalize `nodes` to any batch size by a second pass, on three `inputs`.

    Returns:
        The nodes, and the reason why they cannot replace the model, if there is one.
    """
    recorder, state = GraphRecorder(model, 3), StateSnapshot(model)
    try:
        recorder.run(inputs)
        pairs = zip(nodes, recorder.nodes, strict=True)
        generalized = [passes.generalize_batch_size(*pair) for pair in pairs]
    except (RuntimeError, ValueError, AssertionError, IndexError):
        return nodes, "its operations depend on the batch size or on earlier batches"
    for name in state.find_changed_names(int | float):
        return nodes, f"its attribute {name} changes from batch to batch"
    return generalized, None
