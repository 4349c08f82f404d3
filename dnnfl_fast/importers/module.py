"""A program as a torch module with a submodule per node, which every analysis can trace."""

import functools
import re
from collections.abc import Callable, Collection, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from dnnfl_fast.errors import InputError, ModelError
from dnnfl_fast.graph import Trace
from dnnfl_fast.importers.fixed_batch import StepRunner, plan_steps
from dnnfl_fast.importers.program import Program, Step


class StepModule(nn.Module):
    """One node. It owns the constants that the node reads, as `weight`, `bias` and so on."""

    is_leaf = True
    """The torch calls inside it are no sites of their own."""

    def __init__(self, step: Step, constants: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.step = step
        self.attribute_names: dict[str, str] = {}
        """By the constant's name in the program."""
        for index, name in enumerate(step.inputs):
            if (tensor := constants.get(name)) is None:
                continue
            if isinstance(tensor, nn.Parameter):
                count = len(self._parameters)
                attribute = ("weight", "bias")[count] if count < 2 else f"weight{count}"
                self.register_parameter(attribute, tensor)
            else:
                self.register_buffer(attribute := f"constant{index}", tensor)
            self.attribute_names[name] = attribute

    def forward(self, *values: Any, run: Callable[..., Any] | None = None) -> Any:
        """Call the step, or `run` in its place. `values` are its operands except the constants."""
        remaining, attributes = iter(values), self.attribute_names
        operands = [
            getattr(self, attributes[name]) if name in attributes else next(remaining)
            for name in self.step.inputs
        ]
        return (run or self.step)(*operands)


class ImportedModel(nn.Module):
    """An exported graph. Each submodule is named after a node's module, if known, and the node."""

    config: SimpleNamespace

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program
        self.is_quantized = any(step.role == "dequantize" for step in program.steps)
        self.is_borrowed = False
        """Set while an analysis observes or edits the submodules, so that they must run."""
        self._plans: dict[str, dict[Step, StepRunner]] = {}
        self._step_modules: dict[Step, StepModule] = {}
        constants = {
            name: nn.Parameter(t.detach()) if name in program.trainable else t.detach()
            for name, t in program.constants.items()
        }
        for step in program.steps:
            module = self._step_modules[step] = _get_step_class(step.op)(step, constants)
            self._insert_module(step.qualified_name, module)
        self.eval()

    @property
    def input_shape(self) -> tuple[int | None, ...]:
        """The declared shape of one row of the first input; empty if its rank is unknown."""
        return (next(iter(self.program.inputs.values())).shape or ())[1:]

    def open_runtime(self, trace: Trace | None = None) -> Callable[..., Any] | None:
        """A function that replaces `forward` with the format's own runtime, if that is another.

        Args:
            trace: The module's trace. If given, the runtime must reproduce its outputs.
        """
        return None

    def get_constants(self) -> dict[str, Tensor]:
        """The current values of the program's constants."""
        return dict(self.program.constants) | {
            name: getattr(module, attribute)
            for module in self._step_modules.values()
            for name, attribute in module.attribute_names.items()
        }

    def has_cast_weights(self) -> bool:
        """Whether any constant now has another dtype than the export gave it."""
        exported = self.program.constants
        return any(t.dtype != exported[name].dtype for name, t in self.get_constants().items())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        values: dict[str, Any] = self.bind_inputs(*args, **kwargs)
        needs_torch = self.is_borrowed or any(t.requires_grad for t in values.values())
        if not needs_torch and (runtime := self.open_runtime()):
            return runtime(**values)
        program, runners, row_count = self.program, {}, 0
        if program.batch_size:
            key = str([(tensor.shape[1:], tensor.device) for tensor in values.values()])
            if key not in self._plans:
                self._plans[key] = plan_steps(program, self.get_constants(), values)
            runners, row_count = self._plans[key], len(next(iter(values.values())))
        values |= {n: program.constants[n] for n in program.output_names if n in program.constants}

        def run_step(step: Step) -> Any:
            module, runner = self._step_modules[step], runners.get(step)
            operands = [values[name] for name in step.inputs if name not in module.attribute_names]
            return module(*operands, run=runner and functools.partial(runner, row_count))

        return program.run(values, run_step)

    def bind_inputs(self, /, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """The program's inputs by name. Keywords that it does not take are ignored."""
        specs = self.program.inputs
        if len(args) == 1 and isinstance(args[0], Mapping):
            return self.bind_inputs(**args[0])
        given = dict(zip(specs, args, strict=False))
        free_names = specs.keys() - given.keys() - kwargs.keys()
        given |= {
            _match_input_name(key, free_names): value
            for key, value in kwargs.items()
            if key not in specs
        }
        given |= kwargs
        if len(specs) == len(kwargs) == 1 and not args:
            given = dict(zip(specs, kwargs.values(), strict=True))
        if len(args) > len(specs) or not all(isinstance(given.get(n), Tensor) for n in specs):
            received = ", ".join(kwargs) or f"{len(args)} positional"
            raise InputError(f"the model takes the inputs {', '.join(specs)}, got {received}")
        inputs = {}
        for name, spec in specs.items():
            tensor, shape = given[name], list(spec.shape or ())
            if shape and not _has_row_shape(tensor, shape[1:]):
                expected = tuple("any" if size is None else size for size in shape[1:])
                raise ModelError(
                    f"the model was exported for {name} of shape {expected} per input, got "
                    f"{tuple(tensor.shape[1:])}"
                )
            if tensor.is_floating_point() != spec.dtype.is_floating_point:
                raise ModelError(f"the model takes {name} as {spec.dtype}, got {tensor.dtype}")
            # Floating-point inputs follow the weights, which an analysis may have cast.
            is_kept = tensor.dtype == spec.dtype or (
                tensor.is_floating_point() and self.is_borrowed and self.has_cast_weights()
            )
            inputs[name] = tensor if is_kept else tensor.to(spec.dtype)
        return inputs

    def _insert_module(self, name: str, module: StepModule) -> None:
        """Add `module` so that `named_modules` gives it `name`, or `name_2` if that is taken."""
        *path, leaf = [part for part in name.replace("#", "_").split(".") if part] or ["node"]
        parent: nn.Module = self
        for part in path:
            parent = parent._modules.setdefault(part, nn.Module())  # type: ignore[assignment]
        key, count = leaf, 1
        while key in parent._modules:
            key = f"{leaf}_{(count := count + 1)}"
        parent._modules[key] = module


@functools.cache
def _get_step_class(op: str) -> type[StepModule]:
    """A subclass named after the operator, since a site's kind is its module's class name."""
    return type(op, (StepModule,), {})


def _match_input_name(key: str, names: Collection[str]) -> str:
    """The one of `names` that an exporter made of `key`, else `key`.

    Exporters lower its case, prefix a dictionary's name, and number a name such as `input`.
    """
    stem = re.sub(r"\W", "_", key).lower()
    patterns = (rf"{stem}(_\d+)?", rf".*_{stem}")
    matches = ([name for name in names if re.fullmatch(each, name)] for each in patterns)
    return next((found[0] for found in matches if len(found) == 1), key)


def _has_row_shape(tensor: Tensor, shape: list[int | None]) -> bool:
    sizes = tensor.shape[1:]
    return len(sizes) == len(shape) and all(
        expected in (None, size) for size, expected in zip(sizes, shape, strict=True)
    )
