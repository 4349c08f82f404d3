"""One model at three levels of fusion, whose nodes agree wherever they share an id."""

from dnnfl_fast.graph import Graph, Node, Trace
from dnnfl_fast.graph.fusion import fuse_graph, pack_dense_weights
from dnnfl_fast.graph.nodes import INPUT, Schedule
from dnnfl_fast.trees import count_row_elements


class FusionLevels:
    """`traced` can take other weights, `folded` shows every activation, and `fused` is fastest."""

    def __init__(self, trace: Trace) -> None:
        self.traced = traced = trace.graph.prune()
        self.fused = pack_dense_weights(fuse_graph(traced))
        self.folded = fuse_graph(
            traced, [node.id for node in traced.nodes if not self._feeds_only_norm(node)]
        )
        self._absorbed = {graph: self._find_absorbed(graph) for graph in (self.fused, self.folded)}
        self.output_elements = count_row_elements(trace.outputs)
        # With three inputs, since a traced shape may begin with 2 by chance.
        values = {INPUT: trace.inputs[[0, 1, 0]]}
        self.shapes = {INPUT: traced.input_shape}
        """Of the folded graph's values that have a row per input."""
        for node in Schedule(self.folded.nodes, ()).run(values, 3):
            if node.shape is not None and values[node.id].shape == (3, *node.shape):
                self.shapes[node.id] = node.shape

    def get_traced_nodes(self, id: int) -> list[Node]:
        """The traced nodes of the folded node `id`: itself, or a layer and its normalization."""
        return [self.traced.by_id[link] for link in (*self._absorbed[self.folded][id], id)]

    def get_fastest_node(self, id: int, fusible: set[int]) -> Node:
        """The most fused node that computes the value `id` and absorbs only `fusible` nodes."""
        for graph, absorbed in self._absorbed.items():
            if id in absorbed and absorbed[id] <= fusible:
                return graph.by_id[id]
        return self.traced.by_id[id]

    def _feeds_only_norm(self, node: Node) -> bool:
        return [consumer.op for consumer in self.traced.consumers[node.id]] == ["batch_norm"]

    def _find_absorbed(self, graph: Graph) -> dict[int, set[int]]:
        """For each node of `graph`, the other traced nodes that were fused into it."""
        absorbed: dict[int, set[int]] = {}
        for node in self.traced.nodes:
            removed = [id for id in node.inputs if id != INPUT and id not in graph.by_id]
            absorbed[node.id] = set(removed).union(*(absorbed[id] for id in removed))
        return {id: absorbed[id] for id in graph.by_id}
