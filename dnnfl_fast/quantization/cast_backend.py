"""An export in float16 or bfloat16, in which storing each tensor in 16 bits is a quantizer."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import starmap
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from dnnfl_fast.graph import Trace
from dnnfl_fast.importers import ImportedModel
from dnnfl_fast.importers.program import Step
from dnnfl_fast.quantization.originals import OriginalWeights
from dnnfl_fast.quantization.program_backend import bind_inputs, guess_channel_axis, sort_operations
from dnnfl_fast.quantization.quantizers import Backend, Quantizer, Rounding, Visitor
from dnnfl_fast.trees import Tensors, move_tensors

_CAST_OPS = ("Cast", "CastLike", "to", "_to_copy", "type_as")


class CastBackend(Backend):
    """Runs the program in float32. A subclass inserts casts around the operations of a plan."""

    def __init__(self, model: ImportedModel, trace: Trace, reference_trace: Trace) -> None:
        self._model, self._trace, self._program = model, trace, model.program
        self.batch_size = model.program.batch_size
        self._constants = {n: t.detach().cpu() for n, t in model.get_constants().items()}
        self._dtypes = {n: t.dtype for n, t in self._constants.items() if _is_16_bit(t)}
        """By the name of each 16-bit tensor."""
        self.dtype = next(iter(self._dtypes.values()), torch.float16)
        self._weights: dict[str, Tensor] = {}
        """The reference's value for each 16-bit constant that it has."""
        self._by_tensor: dict[str, Quantizer] = {}
        originals = OriginalWeights(reference_trace)
        for name in self._dtypes:
            if (original := originals.find_cast_source(self._constants[name])) is not None:
                self._weights[name] = original.float()
        inputs = bind_inputs(model, trace.inputs[[0] * (self.batch_size or 1)], self._program)
        self._dtypes |= {name: t.dtype for name, t in inputs.items() if _is_16_bit(t)}
        values = self._constants | inputs
        weight_names = self._weights.keys() & self._program.trainable

        def find_quantizers(step: Step) -> Any:
            result = step(*(values[name] for name in step.inputs))
            for name in filter(weight_names.__contains__, step.inputs):
                operations = frozenset(self._list_readers([name]))
                quantizer = Quantizer(name, "weight", step.name, step.module, operations, (name,))
                self._by_tensor.setdefault(name, quantizer)
            self._dtypes |= {
                n: t.dtype for n, t in step.name_results(result).items() if _is_16_bit(t)
            }
            is_computed = step.role == "compute" and step.outputs[0] in self._program.variables
            if is_computed and any(map(_is_16_bit, tree_leaves(result))):
                operations = frozenset([step.name, *self._list_readers(step.outputs)])
                fields = step.name, step.module, operations, step.outputs
                self._by_tensor[step.outputs[0]] = Quantizer(
                    step.qualified_name, "activation", *fields
                )
            return result

        self._program.run(values, find_quantizers)
        self.quantizers = list(self._by_tensor.values())

    def run_float(self, inputs: Tensors, visit: Visitor) -> Tensors:
        program = self._program
        values = _cast_to_float(self._constants | bind_inputs(self._model, inputs, program))
        for name in self._weights.keys() & self._by_tensor.keys():
            rounding = Rounding(self._by_tensor[name], self._weights[name], values[name].clone, 0)
            values[name] = visit(rounding)
        # Statistics have no gradients, so their error counts as that of the step that reads them.
        originals = {n: t for n, t in self._weights.items() if n not in self._by_tensor}

        def run_step(step: Step) -> Any:
            operands = [values[name] for name in step.inputs]
            result = step(*map(originals.get, step.inputs, operands))
            if step.op in _CAST_OPS and _is_16_bit(result):
                result = operands[0].float()
            result = _cast_to_float(result)
            if (quantizer := self._by_tensor.get(step.outputs[0])) is None:
                return result
            tensors, structure = tree_flatten(result)

            @torch.no_grad()
            def compute_rounded(index: int) -> Tensor:
                has_statistics = not originals.keys().isdisjoint(step.inputs)
                tensor: Tensor = (tree_leaves(step(*operands)) if has_statistics else tensors)[
                    index
                ]
                return tensor.to(self.dtype).float()

            def visit_tensor(index: int, tensor: Any) -> Any:
                if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
                    return tensor
                axis = guess_channel_axis(quantizer, tensor)
                return visit(Rounding(quantizer, tensor, partial(compute_rounded, index), axis))

            return structure.unflatten(starmap(visit_tensor, enumerate(tensors)))

        outputs = self._trace.select_outputs(program.run(values, run_step), len(inputs))
        return move_tensors(outputs, inputs.device)

    def list_operations(self) -> list[str]:
        return sort_operations(self._program, super().list_operations())

    def _list_readers(self, names: Iterable[str]) -> Iterator[str]:
        """The steps that compute with `names`, and the reshapes and similar steps before them."""
        for step in (step for name in names for step in self._program.consumers.get(name, ())):
            yield step.name
            if step.role in ("reshape", "movement"):
                yield from self._list_readers(step.outputs)


def _is_16_bit(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)


def _cast_to_float(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda t: t.float() if _is_16_bit(t) else t, tree)
