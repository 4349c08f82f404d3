"""Hidden defects: pairs that get the same class, but for different reasons."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from dnnfl_fast import attribution
from dnnfl_fast.data import Batch, Normalization
from dnnfl_fast.errors import InputError, make_unknown_name_error, require_share
from dnnfl_fast.fingerprint import compute_code_digest
from dnnfl_fast.graph import Trace
from dnnfl_fast.graph.scores import find_invalid_rows
from dnnfl_fast.kernels import EXCLUDED
from dnnfl_fast.oracles.base import Oracle, OracleContext
from dnnfl_fast.oracles.relations import DEFAULT_RELATIONS, RELATIONS, Relation
from dnnfl_fast.oracles.single_model import Metamorphic
from dnnfl_fast.tasks import Classification
from dnnfl_fast.trees import Tensors, describe_tensors

MIN_IOU = 0.2
Relations = str | Relation | Sequence[str | Relation]


@dataclass(frozen=True)
class HiddenDefects:
    """As an oracle: a pair fails if its classes differ, or if its explanations hardly overlap.

    An explanation is the concept mask of the predicted class's Integrated Gradients from a black
    image. The follow-up's mask is moved back through the relation before the two are compared.
    Morphological opening erases strokes under three pixels wide. Where it leaves both masks empty,
    or is the reason for their low IoU, the masks from Otsu's threshold are compared instead.

    Args:
        relations: Names or `Relation`s, which need an `undo`.
        steps: The number of integration steps.
        min_iou: A pair whose masks have a lower IoU fails.
    """

    relations: Relations = DEFAULT_RELATIONS
    steps: int = attribution.STEPS
    min_iou: float = MIN_IOU

    def __post_init__(self) -> None:
        attribution.require_steps(self.steps)
        require_share("min_iou", self.min_iou)
        names = [relation.name for relation in self.list_relations()]
        if not names or len(set(names)) < len(names):
            raise InputError("relations must name one or more different relations")

    def list_relations(self) -> list[Relation]:
        items = self.relations if isinstance(self.relations, list | tuple) else [self.relations]
        return [relation for item in items for relation in _resolve_relations(item)]


def _resolve_relations(item: object) -> list[Relation]:
    if isinstance(item, Relation):
        if item.undo is None:
            raise InputError(
                f"relation {item.name!r} needs `undo` to move its masks back; "
                "if no pixel moves, pass undo=lambda masks: masks"
            )
        return [item]
    if not isinstance(item, str):
        raise InputError(f"a relation must be a name or a Relation, got {item!r:.60}")
    names = DEFAULT_RELATIONS if item == "relations" else [n.strip() for n in item.split(",")]
    for name in set(names) - RELATIONS.keys():
        raise make_unknown_name_error("relation", name, RELATIONS)
    return [RELATIONS[name] for name in names]


class Explainer:
    """Computes concept masks before morphological opening, and caches the last originals'."""

    def __init__(self, normalization: Normalization | None, steps: int, exact: bool) -> None:
        self.normalization, self.steps, self._exact = normalization, steps, exact
        self.integrator: attribution.Integrator | None = None
        self._cache: tuple[Tensor, Tensor, Tensor, Tensor] | None = None

    @contextlib.contextmanager
    def open(self, model: nn.Module, trace: Trace) -> Iterator[None]:
        if self.integrator is None:
            self.integrator = attribution.Integrator(model, trace, self._exact)
        try:
            yield
        finally:
            self.integrator = self._cache = None

    def compute_masks(
        self, images: Tensor, classes: Tensor, selected: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The masks of the `selected` images, and whether their gradients were finite."""
        assert self.integrator is not None
        black = torch.zeros_like(images[:1])
        baseline = self.normalization.inputs(black) if self.normalization else black
        values = self.integrator(images[selected], baseline, classes[selected], self.steps)
        masks = torch.zeros_like(images[:, 0], dtype=torch.bool)
        finite = torch.zeros_like(selected)
        masks[selected] = attribution.find_salient_pixels(values)
        finite[selected] = values.flatten(1).isfinite().all(1)
        return masks, finite

    def compute_original_masks(
        self, images: Tensor, classes: Tensor, selected: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Like `compute_masks`, but reuses the masks that an earlier relation has requested."""
        if self._cache is None or self._cache[0] is not images:
            masks, finite = self.compute_masks(images, classes, selected)
        else:
            _, explained, old_masks, old_finite = self._cache
            masks, finite = self.compute_masks(images, classes, selected & ~explained)
            masks, finite, selected = masks | old_masks, finite | old_finite, selected | explained
        self._cache = images, selected, masks, finite
        return masks, finite


@dataclass(frozen=True, eq=False)
class MaskOverlaps:
    """A batch of pairs. Masks and IoU exist only where both classes are the same."""

    violated: Tensor
    hidden: Tensor
    excluded: Tensor
    """An output or a gradient was not finite, so that the pair is neither of the above."""
    iou: Tensor
    """NaN where nothing was compared."""
    masks: Tensor
    follow_up_masks: Tensor
    """In the follow-ups' coordinates."""


class HiddenDefectOracle(Oracle):
    """One relation of `HiddenDefects`."""

    requires_task = False

    def __init__(self, relation: Relation, explainer: Explainer, min_iou: float) -> None:
        self.name = f"hidden-{relation.name}"
        self.relation, self.explainer, self._min_iou = relation, explainer, min_iou
        self._metamorphic = Metamorphic(relation, explainer.normalization)
        # The black baseline requires a known pixel range, even if the relation does not.
        self._pixel_checker = Metamorphic(
            replace(relation, on_pixels=True), explainer.normalization
        )
        undo = "" if relation.is_built_in else compute_code_digest(relation.undo)
        self.identity = (
            f"{self._metamorphic.identity}{undo}, {explainer.steps} steps from black in "
            f"{explainer.normalization or 'pixels'}, IoU {float(min_iou)}"
        )
        self._follow_ups = torch.empty(0)

    def open(self, context: OracleContext) -> contextlib.AbstractContextManager[object]:
        inputs, task = context.trace.inputs, context.task
        if not isinstance(inputs, Tensor) or inputs.ndim != 4 or not inputs.is_floating_point():
            raise InputError(
                "explanations need floating-point images (inputs, channels, height, width) as the "
                f"only input, got {describe_tensors(inputs)}"
            )
        if task and not isinstance(task, Classification):
            raise InputError(f"explanations need task 'classification', got {task.name!r}")
        self.task = task
        context.trace.count_classes()
        return self.explainer.open(context.model, context.trace)

    def check(self, batch: Batch, example_outputs: Tensors) -> None:
        self._pixel_checker.check(batch, example_outputs)

    def make_follow_ups(self, inputs: Tensors) -> Tensor:
        # Kept for `compare`, since a relation may be random.
        follow_ups = self._metamorphic.make_follow_ups(inputs)
        assert isinstance(follow_ups, Tensor)
        self._follow_ups = follow_ups
        return follow_ups

    def compute_outcomes(
        self, batch: Batch, outputs: Tensors, follow_up_outputs: Tensors | None
    ) -> Tensor:
        """This synchronizes with the device, to explain only the pairs that agree."""
        assert isinstance(batch.inputs, Tensor)
        assert isinstance(outputs, Tensor)
        assert isinstance(follow_up_outputs, Tensor)
        self.latest_targets = outputs.argmax(1)
        overlaps = self.compare(batch.inputs, outputs, follow_up_outputs)
        failed = (overlaps.violated | overlaps.hidden).to(torch.uint8)
        return torch.where(overlaps.excluded, EXCLUDED, failed)

    def compare(self, inputs: Tensor, outputs: Tensor, follow_up_outputs: Tensor) -> MaskOverlaps:
        """Compare `inputs` with their last follow-ups, given the outputs for both."""
        classes = outputs.argmax(1)
        usable = ~(find_invalid_rows(outputs) | find_invalid_rows(follow_up_outputs))
        agree = usable & (classes == follow_up_outputs.argmax(1))
        masks, finite = self.explainer.compute_original_masks(inputs, classes, agree)
        follow_up_masks, follow_up_finite = self.explainer.compute_masks(
            self._follow_ups, classes, agree
        )
        compared = finite & follow_up_finite
        regions, follow_up_regions = map(attribution.smooth_masks, (masks, follow_up_masks))
        iou = self._compute_iou(regions, follow_up_regions)
        raw_iou = self._compute_iou(masks, follow_up_masks)
        erased = (iou == 1) & ~regions.flatten(1).any(1)
        is_thin = erased | ((iou < self._min_iou) & (raw_iou >= self._min_iou))
        iou = torch.where(compared, raw_iou.where(is_thin, iou), torch.nan)
        violated = usable & ~agree
        return MaskOverlaps(
            violated,
            iou < self._min_iou,
            ~(violated | compared),
            iou,
            masks.where(is_thin[:, None, None], regions),
            follow_up_masks.where(is_thin[:, None, None], follow_up_regions),
        )

    def _compute_iou(self, masks: Tensor, follow_up_masks: Tensor) -> Tensor:
        assert self.relation.undo is not None
        moved = self.relation.undo(follow_up_masks[:, None].float())
        if not isinstance(moved, Tensor) or moved.shape != masks[:, None].shape:
            raise InputError(
                f"`undo` of relation {self.relation.name!r} must return masks of shape "
                f"{tuple(masks[:, None].shape)}, as on the original images"
            )
        return attribution.iou(masks, moved[:, 0] > 0.5)
