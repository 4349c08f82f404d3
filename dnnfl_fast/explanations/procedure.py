"""One pass over the data that tests every pair, and keeps a few as examples."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from math import isnan
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor, nn

from dnnfl_fast import attribution
from dnnfl_fast.data import Batch, Source
from dnnfl_fast.errors import InputError, require_count
from dnnfl_fast.explanations.result import Explanation, Pair, PairExample, PairOutcome
from dnnfl_fast.harness import (
    INDICES,
    Harness,
    Mergeable,
    Options,
    RecordTable,
    State,
    map_batches,
    open_harness,
)
from dnnfl_fast.oracles.hidden import MIN_IOU, HiddenDefectOracle, HiddenDefects, Relations
from dnnfl_fast.oracles.relations import DEFAULT_RELATIONS
from dnnfl_fast.runtime import Executor
from dnnfl_fast.trees import get_tensors

DEFAULT_EXAMPLE_COUNT = 6
_OUTCOMES: tuple[PairOutcome, ...] = "excluded", "violated", "hidden", "agreed"


def explain(
    model: nn.Module,
    data: Any,
    *,
    relations: Relations = DEFAULT_RELATIONS,
    steps: int = attribution.STEPS,
    min_iou: float = MIN_IOU,
    examples: int = DEFAULT_EXAMPLE_COUNT,
    **options: Unpack[Options],
) -> Explanation:
    """Find pairs of an image and its follow-up whose predictions or explanations differ.

    Args:
        model: An image classifier.
        data: The images, in any form that `collect` takes. No labels are needed.
        relations: Names or `Relation` objects. Each gives one follow-up per image.
        steps: The number of interpolation points of Integrated Gradients.
        min_iou: A pair with equal predictions is a hidden defect if the IoU of its concept masks is
            below this; see `HiddenDefects`.
        examples: How many hidden defects and violations per relation to keep with their images.
        **options: How to read the data and run the model, including `checkpoint`, `resume` and
            `distributed`.

    Returns:
        Every pair's outcome, the counts by relation, and the verdict.
    """
    if options.get("oracle") is not None:
        raise InputError("explain does not support 'oracle': pass `relations` instead")
    for name in ("reference", "tolerance", "layers"):
        if options.get(name) is not None:
            raise InputError(f"explain does not support {name!r}")
    require_count("examples", examples, least=0)
    options["oracle"] = HiddenDefects(relations, steps, min_iou)
    with open_harness(model, data, options) as harness:
        source, class_count = harness.source, harness.require_classes("explain")
        if source.labelled:
            # Labels only provide class names here, so they need not match the model.
            with contextlib.suppress(InputError):
                harness.notes |= source.map_labels(class_count)
        oracles = [oracle for oracle in harness.oracles if isinstance(oracle, HiddenDefectOracle)]
        executor = harness.create_executor([])
        table, sampler = RecordTable(torch.device("cpu"), source.size), _ExampleSampler(examples)
        accumulators: dict[str, Mergeable] = {"pairs": table, "examples": sampler}
        names = [oracle.relation.name for oracle in oracles]
        for records, candidates in map_batches(
            harness,
            lambda batch: _test_batch(harness, executor, oracles, batch),
            accumulators,
            {"relations": names, "numbers of examples": int(examples)},
        ):
            table.append(records.pop(INDICES), records)
            sampler.add_examples(candidates)
        pairs = _create_pairs(source, names, table.pop_columns())
        integrator = oracles[0].explainer.integrator
        assert integrator is not None
        return Explanation(
            pairs,
            [entry.example for entry in sampler.entries],
            int(steps),
            float(min_iou),
            dict(source.class_names),
            harness.skipped,
            harness.notes | {"gradients": integrator.description},
        )


class _IndexedExample(NamedTuple):
    input_index: int
    example: PairExample


def _test_batch(
    harness: Harness, executor: Executor, oracles: Sequence[HiddenDefectOracle], batch: Batch
) -> tuple[dict[str, Tensor], list[_IndexedExample]]:
    """Return the batch's records, of shape (inputs, relations), and each pair with its images."""

    def convert_to_pixels(inputs: Tensor) -> Tensor:
        pixels = harness.normalization.pixels(inputs) if harness.normalization else inputs
        return (pixels.float().nan_to_num(0).clamp(0, 1) * 255).round().to("cpu", torch.uint8)

    assert batch.positions is not None
    (inputs,) = get_tensors(batch.inputs)
    (outputs,) = get_tensors(executor(inputs))
    originals, columns, follow_up_pixels, masks = convert_to_pixels(inputs), [], [], []
    for oracle in oracles:
        follow_ups = oracle.make_follow_ups(inputs)
        (follow_up_outputs,) = get_tensors(executor(follow_ups))
        overlaps = oracle.compare(inputs, outputs, follow_up_outputs)
        flags = [overlaps.excluded, overlaps.violated, overlaps.hidden]
        columns.append(
            {
                "outcome": torch.stack([*flags, torch.ones_like(flags[0])], 1).byte().argmax(1),
                "prediction": outputs.argmax(1),
                "follow_up_prediction": follow_up_outputs.argmax(1),
                "iou": overlaps.iou,
                "blank": (overlaps.iou == 1) & ~overlaps.masks.flatten(1).any(1),
            }
        )
        follow_up_pixels.append(convert_to_pixels(follow_ups))
        masks.append((overlaps.masks.cpu(), overlaps.follow_up_masks.cpu()))
    records = {name: torch.stack([each[name] for each in columns], 1).cpu() for name in columns[0]}
    records[INDICES] = batch.positions.cpu()
    examples, input_indices = [], records[INDICES].tolist()
    pairs = _create_pairs(harness.source, [oracle.relation.name for oracle in oracles], records)
    for pair_index, pair in enumerate(pairs):
        row, relation = divmod(pair_index, len(oracles))
        images = originals[row], follow_up_pixels[relation][row]
        pair_masks = (
            None if pair.iou is None else (masks[relation][0][row], masks[relation][1][row])
        )
        examples.append(_IndexedExample(input_indices[row], PairExample(pair, images, pair_masks)))
    return records, examples


def _create_pairs(
    source: Source, relation_names: Sequence[str], records: Mapping[str, Tensor]
) -> list[Pair]:
    keys = "outcome", "prediction", "follow_up_prediction", "iou", "blank"
    columns = (records[key].flatten().tolist() for key in keys)
    input_names = map(source.get_input_name, records[INDICES].tolist())
    names = ((name, relation) for name in input_names for relation in relation_names)
    return [
        Pair(name, relation, _OUTCOMES[code], before, after, None if isnan(iou) else iou, blank)
        for (name, relation), code, before, after, iou, blank in zip(names, *columns, strict=True)
    ]


class _ExampleSampler:
    """Keeps, per relation, `count` hidden defects and violations, and the best agreement.

    Examples are ordered by IoU and then by input index, so the order of arrival does not matter.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self.entries: list[_IndexedExample] = []

    def add_examples(self, candidates: Iterable[_IndexedExample]) -> None:
        groups: dict[tuple[str, PairOutcome], list[_IndexedExample]] = {}
        for entry in (*self.entries, *candidates):
            pair = entry.example.pair
            if pair.outcome != "excluded" and not pair.blank:
                groups.setdefault((pair.relation, pair.outcome), []).append(entry)
        self.entries = []
        for (_, outcome), group in sorted(groups.items()):
            sign, count = (-1, min(1, self._count)) if outcome == "agreed" else (1, self._count)
            group.sort(key=lambda entry: (sign * (entry.example.pair.iou or 0), entry.input_index))
            for index, example in group[:count]:
                # Copies, so that an image does not keep its whole batch alive.
                tensors = [tensor.clone() for tensor in (*example.images, *(example.masks or ()))]
                self.entries.append(_create_entry(index, example.pair, tensors))

    def export_state(self) -> State:
        pairs = []
        tensors: dict[str, Tensor] = {}
        for slot, (index, example) in enumerate(self.entries):
            images = (*example.images, *(example.masks or ()))
            pairs.append([index, asdict(example.pair), len(images)])
            tensors |= {f"{slot}/{number}": image for number, image in enumerate(images)}
        return {"pairs": pairs}, tensors

    def merge_state(self, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        self.add_examples(
            _create_entry(index, Pair(**pair), [tensors[f"{slot}/{n}"] for n in range(count)])
            for slot, (index, pair, count) in enumerate(header["pairs"])
        )


def _create_entry(input_index: int, pair: Pair, tensors: Sequence[Tensor]) -> _IndexedExample:
    """`tensors` are the two images and then, if the pair has any, the two masks."""
    masks = (tensors[2], tensors[3]) if len(tensors) > 2 else None
    return _IndexedExample(input_index, PairExample(pair, (tensors[0], tensors[1]), masks))
