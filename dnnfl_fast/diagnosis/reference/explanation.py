"""Explaining each region's error: by weights, arguments, randomness, precision or other code."""

from collections.abc import Mapping
from dataclasses import replace
from statistics import median_low

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from dnnfl_fast.diagnosis.differences import Difference
from dnnfl_fast.diagnosis.reference.alignment import Alignment, Region
from dnnfl_fast.diagnosis.reference.arguments import (
    describe_argument_changes,
    describe_attribute_changes,
)
from dnnfl_fast.diagnosis.reference.derivation import derive_weights
from dnnfl_fast.diagnosis.reference.origins import Origin, OriginFinder
from dnnfl_fast.diagnosis.reference.pairing import is_identity, is_layer
from dnnfl_fast.diagnosis.reference.precision import explain_precision
from dnnfl_fast.diagnosis.reference.recording import (
    find_common_module,
    suppress_replay_errors,
)
from dnnfl_fast.diagnosis.reference.replay import RegionReplay
from dnnfl_fast.diagnosis.reference.values import LOCAL_ROUNDING_DIVISOR, compute_error, dequantize
from dnnfl_fast.diagnosis.reference.weights import (
    INITIAL_WEIGHTS,
    WeightDescriber,
    is_equal_after_cast,
)
from dnnfl_fast.graph import Node

_MAX_JOINED_CLAUSES = 2


def find_differences(alignment: Alignment, describer: WeightDescriber) -> list[Difference]:
    """Explain every region that has an error. The result is in execution order, by unique name."""
    by_name: dict[str, Difference] = {}
    noise = 3 * compute_typical_error(alignment)
    for id, region in alignment.regions.items():
        if region.has_error and id not in alignment.cancelled_ids:
            # A region that cannot be explained is not restored, so it can only prevent a verdict.
            with suppress_replay_errors():
                for new in _RegionExplainer(alignment, region, describer, noise).explain():
                    earlier = by_name.get(new.name)
                    by_name[new.name] = _merge(earlier, new) if earlier else new
    return list(by_name.values())


def compute_typical_error(alignment: Alignment) -> float:
    """The median error of the regions with a layer, which a few faults do not raise."""
    layers = alignment.pairing.layers
    errors = [
        0.0 if id in alignment.cancelled_ids else region.cut.error
        for id, region in alignment.regions.items()
        if any(node.id in layers for node in region.nodes)
    ]
    return median_low(errors) if len(errors) > 1 else 0.0


class _RegionExplainer(RegionReplay):
    """`noise` is the error that most layers have, up to which values inside the region match."""

    def __init__(
        self, alignment: Alignment, region: Region, describer: WeightDescriber, noise: float
    ) -> None:
        super().__init__(alignment, region)
        threshold = max(region.tolerance, min(noise, min(region.cut.error, 1) / 3))
        self._describer = describer
        self._finder = OriginFinder(alignment, region, self.values, threshold)

    def explain(self) -> list[Difference]:
        region = self.region
        if differences := self._explain_randomness() or self._explain_pruning():
            return differences
        if self._is_quantized():
            return [self._blame_quantization()]
        if region.has_same_structure and (differences := self._compare_twins()):
            return differences
        expected = derive_weights(self, self._describer.reference_state)
        if differences := self._blame_weights(expected) or explain_precision(self):
            return differences
        is_plain = all(cut.layout.is_identity for cut in (*region.sources, region.cut))
        is_unchanged = region.has_same_structure and is_plain and not self._has_other_wiring()
        # A sum that cancels amplifies the rounding of 16-bit weights.
        is_rounded = self.subject.specs[region.cut.id].is_half and (
            region.cut.error < LOCAL_ROUNDING_DIVISOR * region.tolerance / 2
        )
        if is_unchanged or is_rounded:
            description = "it rounds differently from the reference"
            return [
                self.create_difference(region.nodes[-1], "rounding", description, is_specific=False)
            ]
        origin = self._finder.find_origin()
        layer = next(filter(self._has_other_weights, origin.unmatched), None)
        return [self._blame_layer(layer, origin) if layer else self._blame_code(origin)]

    def _blame_quantization(self) -> Difference:
        origin, nodes = self._finder.find_origin(), self.region.nodes
        layers = [node for node in nodes if node.id in self.alignment.pairing.layers]
        node = (
            (layers or nodes)[-1] if origin.is_omitted or is_identity(origin.node) else origin.node
        )
        difference = self.create_difference(
            node, "quantization", "its quantized result differs", is_specific=False
        )
        # A fake quantizer is a child of the layer whose weights or outputs it rounds.
        parent = node.scope.rpartition(".")[0]
        if is_identity(node) and hasattr(self.subject.model.get_submodule(parent), "weight"):
            return replace(difference, name=parent)
        return difference

    def _is_quantized(self) -> bool:
        region = self.region
        return any(
            "quantize" in node.op
            or node.op.endswith("_dynamic")
            or (node.id in recording.specs and recording.specs[node.id].is_quantized)
            or any(map(is_traceable_wrapper_subclass, node.list_leaves()))
            for recording, nodes in (
                (self.subject, region.nodes),
                (self.reference, region.reference_nodes),
            )
            for node in nodes
        )

    def _explain_randomness(self) -> list[Difference]:
        """Blame the first operation whose result changes when the region runs again."""
        region, known = self.region, self.alignment.reference_values
        values = self.subject.compute_values(region.nodes, self.sources)
        changed = [
            node
            for node in region.nodes
            if isinstance(values[node.id], Tensor)
            and "empty" not in node.op
            and compute_error(values[node.id], self.values[node.id]) > region.tolerance
        ]
        if region.nodes[-1] not in changed:
            return []
        id, source_ids = region.cut.reference_id, [c.reference_id for c in region.reference_sources]
        sources = {source_id: known[source_id] for source_id in source_ids}
        repeated = self.reference.compute_values(region.reference_nodes, sources)
        if compute_error(repeated[id], known[id]) > region.tolerance:
            fields = {"error": 0.0, "is_specific": False}
            return [
                self.create_difference(
                    changed[0], "rounding", "it is random in both models", **fields
                )
            ]
        return [
            self.create_difference(
                changed[0], "code", f"its {changed[0].op} is random in eval mode"
            )
        ]

    def _explain_pruning(self) -> list[Difference]:
        """Blame the layer that removes channels, if the reference without them has this error."""
        alignment, region = self.alignment, self.region
        narrowed = [cut for cut in region.reference_sources if cut.layout.channels is not None]
        if not narrowed:
            return []
        sources = {
            cut.reference_id: cut.layout.to_reference(self.get_expected(cut))
            for cut in region.reference_sources
        }
        result = self.reference.compute_values(region.reference_nodes, sources)
        expected = region.cut.layout.to_subject(result[region.cut.reference_id])
        if compute_error(self.values[region.cut.id], expected) > self.max_error:
            return []
        cut, cut_ids = narrowed[-1], {region.cut.id}
        while True:
            cut_ids.add(cut.id)
            nodes, earlier = alignment.regions[cut.id].nodes, alignment.regions[cut.id].sources
            layers = [node for node in nodes if node.id in alignment.pairing.layers]
            earlier = [source for source in earlier if source.layout.channels is not None]
            if layers or not earlier:
                break
            cut = earlier[-1]
        description = "some of its channels are removed"
        fields = {"cut_ids": frozenset(cut_ids), "is_specific": False}
        return [self.create_difference((layers or nodes)[-1], "pruning", description, **fields)]

    def _list_twins(self) -> list[tuple[Node, Node]]:
        """The pairs of operations in a region whose two sides have the same structure."""
        sides = self.region.nodes, self.region.reference_nodes
        return list(zip(*([n for n in side if not is_identity(n)] for side in sides), strict=True))

    def _has_other_wiring(self) -> bool:
        """Whether twins read the cuts in another order, or the subject casts to an integer."""
        cuts, specs = self.alignment.cuts, self.subject.specs
        is_crossed = any(
            id in cuts
            and other_id in self.alignment.reference_cuts
            and cuts[id].reference_id != other_id
            for node, other in self._list_twins()
            for id, other_id in zip(node.inputs, other.inputs, strict=False)
        )
        casts = (specs[n.id] for n in self.region.nodes if is_identity(n) and n.id in specs)
        return is_crossed or not all(spec.is_real for spec in casts)

    def _compare_twins(self) -> list[Difference]:
        """List the literal arguments and the tensors that differ between equal operators."""
        origins, expected = [], {}
        for node, other in self._list_twins():
            origin = self._finder.compare_arguments(node, other)
            clauses = [origin.description] if origin else []
            for name, tensor, other_tensor in self.pair_tensors(node, other):
                if tensor.shape != other_tensor.shape:
                    shapes = tuple(tensor.shape), tuple(other_tensor.shape)
                    clauses.append(f"its {name} has shape {shapes[0]}, the reference's {shapes[1]}")
                elif clause := self._describe_other_tensor(tensor, other_tensor):
                    clauses.append(clause)
                elif tensor in self.subject.keys:
                    expected[self.subject.keys[tensor]] = other_tensor
                elif not is_equal_after_cast(tensor, other_tensor):
                    clauses.append(f"a constant operand of its {node.op} differs")
            origins += [Origin(node, " and ".join(clauses))] * bool(clauses)
        # Later arguments may differ only because they are computed from the first one's shape.
        differences = [self._blame_code(origin) for origin in origins[:1]]
        return differences + self._blame_weights(expected)

    def _describe_other_tensor(self, tensor: Tensor, expected: Tensor) -> str | None:
        """A clause if `tensor` is right for its key, but the reference reads another key."""
        key, other_key = self.subject.keys.get(tensor), self.reference.keys.get(expected)
        namesake = self._describer.reference_state.get(key or "")
        if other_key is None or namesake is None or namesake is expected:
            return None
        is_right = is_equal_after_cast(tensor, namesake) and not is_equal_after_cast(
            tensor, expected
        )
        is_shared = self._describer.state.get(other_key) is tensor
        has_other = other_key in self._describer.state and is_equal_after_cast(
            self._describer.state[other_key], expected
        )
        if is_right and (is_shared or has_other):
            return f"it reads {key} where the reference reads {other_key}"
        return None

    def _blame_weights(self, expected: Mapping[str, Tensor]) -> list[Difference]:
        cut = self.region.cut
        return [
            replace(difference, error=cut.error, cut_ids=frozenset([cut.id]))
            for difference in self._describer.list_differences(expected)
        ]

    def _has_other_weights(self, node: Node) -> bool:
        """Whether `node` is a layer that has the operand of its twin, but not its weights."""
        if not (twin := self.get_twin(node)) or self.has_same_weight(node, twin):
            return False
        id, other_id = self.subject.list_operands(node)[0], self.reference.list_operands(twin)[0]
        is_cut = id in self.sources and self.alignment.cuts[id].reference_id == other_id
        expected = self.alignment.reference_values[other_id]
        return is_cut or self._finder.is_match(self.values[id], expected)

    def _blame_layer(self, layer: Node, origin: Origin) -> Difference:
        """A layer whose weights may be merged or folded, so that no values for them are known."""
        twin = self.get_twin(layer)
        clauses = describe_argument_changes(layer, twin) if twin and layer.op == twin.op else []
        if clauses := [clause for clause in clauses if "=" in clause]:
            return self._blame_code(Origin(layer, " and ".join(clauses)))
        description = f"its result differs: {origin.description}"
        if "weight" in layer.kwargs and layer.kwargs.get("bias") is None and origin.is_omitted:
            description += ", and it has no bias"
        difference = self._blame_code(Origin(layer, description, span=origin.unmatched))
        return replace(difference, is_specific=False)

    def _blame_code(self, origin: Origin) -> Difference:
        description = origin.description
        if " for the reference's " not in description:
            description += self._describe_result()
        description += self._describe_attributes(origin, description)
        recording = self.reference if origin.is_omitted else self.subject
        name = recording.get_name(origin.node)
        # Several layers without a counterpart, as in an adapter or an omitted block.
        if len({node.scope for node in origin.span if is_layer(recording, node)}) > 1:
            scopes = (n.scope for n in origin.span if not n.spec.is_rearrangement)
            name = find_common_module(scopes) or name
        # Layers of another size throughout belong to another network.
        fields = {"name": name, "is_specific": " has shape " not in description}
        return self.create_difference(self.region.nodes[-1], "code", description, **fields)

    def _describe_result(self) -> str:
        """A clause if the result has another shape, or is a multiple of the reference's."""
        cut = self.region.cut
        actual, expected = self.values[cut.id], self.get_expected(cut)
        if not isinstance(actual, Tensor) or not actual.is_floating_point():
            return ""
        if actual.shape != expected.shape:
            shapes = tuple(actual.shape[1:]), tuple(expected.shape[1:])
            return f", so it gives shape {shapes[0]} for the reference's {shapes[1]}"
        expected = dequantize(expected).to(actual.device, torch.float32)
        factor = float((actual.float() * expected).sum() / expected.square().sum())
        is_scaled = compute_error(actual, expected * factor) <= self.region.tolerance
        return f", so its result is scaled by {factor:.3g}" if is_scaled else ""

    def _describe_attributes(self, origin: Origin, description: str) -> str:
        """A clause for the innermost module around `origin` whose attributes differ."""
        modules, others = (dict(r.model.named_modules()) for r in (self.subject, self.reference))
        twin_id = None if origin.is_omitted else self.alignment.pairing.twins.get(origin.node.id)
        scope = origin.node.scope
        other_scope = self.reference.graph.by_id[twin_id].scope if twin_id else scope
        while True:
            if scope in modules and other_scope in others:
                changes = describe_attribute_changes(modules[scope], others[other_scope])
                if clauses := [c for name, c in changes.items() if f" {name}=" not in description]:
                    return f" (the {type(modules[scope]).__name__} has {', '.join(clauses[:3])})"
                if changes:
                    return ""
            if not scope:
                return ""
            scope = other_scope = scope.rpartition(".")[0]


def _merge(earlier: Difference, new: Difference) -> Difference:
    """Join two differences of one name, as for shared weights or the steps of one module."""
    clauses = list(dict.fromkeys([*earlier.description.split("; "), *new.description.split("; ")]))
    description, kind = "; ".join(clauses[:_MAX_JOINED_CLAUSES]), earlier.kind
    if earlier.description == INITIAL_WEIGHTS:
        description = earlier.description
    elif "rounding" in (earlier.kind, new.kind):
        other = new if earlier.kind == "rounding" else earlier
        description, kind = other.description, other.kind
    elif earlier.kind == new.kind == "overflow":
        prefix, _, ops = earlier.description.partition(" in ")
        all_ops = f"{ops}, {new.description.partition(' in ')[2]}".split(", ")
        description = f"{prefix} in {', '.join(dict.fromkeys(all_ops))}"
    elif earlier.kind != new.kind:
        kind = "code" if "code" in (earlier.kind, new.kind) else kind
    has_same_channels = earlier.channel_shares.keys() == new.channel_shares.keys()
    return Difference(
        earlier.name,
        kind,
        description,
        max(earlier.error, new.error),
        earlier.cut_ids | new.cut_ids,
        {**earlier.expected_state, **new.expected_state},
        new.channel_shares if has_same_channels else {},
        earlier.is_specific or new.is_specific,
    )
