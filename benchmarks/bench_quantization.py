"""`repair(max_drop=)` beside NNCF's accuracy control and ONNX Runtime's `qdq_loss_debug`.

Each method must reach 95% agreement with the float model. All calibrate on 32 inputs and search on
250 others; the reported agreement is on the rest. Times are CPU seconds on one thread.

- dnnfl-fast starts from the file that ONNX Runtime's `quantize_static` wrote.
- `qdq_loss_debug` only ranks that file's quantizers, by SQNR. Here they are then removed in that
  order, with dnnfl-fast's editor and a bisection, which is faster than quantizing again.
- NNCF quantizes the float file itself, and its time includes that. It is skipped if it is not
  installed.

The operations in float are counted in each final file, by `count_float_operations`.
"""

import functools
import itertools
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import quantization
from onnxruntime.quantization import qdq_loss_debug
from PIL import Image
from torch import Tensor, nn

import dnnfl_fast as dnnfl
from dnnfl_fast import models
from dnnfl_fast.quantization import open_backend
from dnnfl_fast.quantization.discovery import get_operand, trace_back
from dnnfl_fast.quantization.onnx_backend import OnnxBackend
from dnnfl_fast.trees import TensorTree

MAX_DROP = 0.05
CALIBRATION_COUNT, SEARCH_COUNT, RANKING_COUNT = 32, 250, 8
TEST_START = CALIBRATION_COUNT + SEARCH_COUNT
TEXT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MODELS = {
    "efficientnet": "efficientnet_b0.ra_in1k",
    "mobilenetv3": "mobilenetv3_small_100.lamb_in1k",
    "distilbert": TEXT_MODEL,
    # The method was developed without these two.
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "deit": "deit_tiny_patch16_224.fb_in1k",
}

type Inputs = dict[str, Tensor]


@dataclass(frozen=True)
class Subject:
    float_path: Path
    int8_path: Path
    inputs: Inputs

    def select_rows(self, start: int, stop: int | None = None) -> Inputs:
        return {name: tensor[start:stop] for name, tensor in self.inputs.items()}

    @functools.cached_property
    def baseline(self) -> tuple[np.ndarray, float]:
        """The float model's test classes, and its seconds per pass."""
        test, start = self.select_rows(TEST_START), time.process_time()
        expected = predict_classes(self.float_path, test)
        return expected, (time.process_time() - start) * SEARCH_COUNT / len(expected)


@dataclass(frozen=True)
class Outcome:
    model: bytes
    details: str


class Reader(quantization.CalibrationDataReader):
    def __init__(self, inputs: Inputs) -> None:
        self.feeds = list_feeds(inputs, 4)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


@pytest.fixture(autouse=True, scope="module")
def use_one_thread() -> Iterator[None]:
    """The peers create their own sessions, whose idle threads would spin and count as time."""
    initialize, thread_count = onnxruntime.InferenceSession.__init__, torch.get_num_threads()

    def initialize_session(
        self: Any, model: Any, sess_options: Any = None, *a: Any, **k: Any
    ) -> None:
        options = sess_options or onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        initialize(self, model, options, *a, **k)

    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnxruntime.InferenceSession, "__init__", initialize_session)
        yield
    torch.set_num_threads(thread_count)


def list_feeds(inputs: Inputs, size: int) -> Iterator[dict[str, np.ndarray]]:
    for start in range(0, len(next(iter(inputs.values()))), size):
        yield {name: tensor[start : start + size].numpy() for name, tensor in inputs.items()}


def predict_classes(model: Path | bytes, inputs: Inputs) -> np.ndarray:
    session = onnxruntime.InferenceSession(model)
    return np.concatenate([session.run(None, f)[0].argmax(1) for f in list_feeds(inputs, 2)])


def load_text_model() -> tuple[nn.Module, Inputs]:
    """Reviews with two clauses of any polarity, so that many lie near the decision boundary."""
    import transformers

    topics = "plot acting music ending dialogue pacing".split()
    opinions = "good dull fine odd slow clever thin warm long familiar simple loud".split()
    clauses = [f"the {topic} is {word}" for topic, word in itertools.product(topics, opinions)]
    generator = random.Random(0)
    texts = [
        generator.choice([" but ", " and "]).join(generator.sample(clauses, 2)) for _ in range(500)
    ]
    tokens = transformers.AutoTokenizer.from_pretrained(TEXT_MODEL)(
        texts, padding=True, return_tensors="pt", return_token_type_ids=False
    )
    return dnnfl.load_model(f"transformers:{TEXT_MODEL}"), dict(tokens)


def load_image_model(name: str, directory: Path) -> tuple[nn.Module, Inputs]:
    import timm

    model = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths = sorted(directory.glob("*/*"))
    order = torch.randperm(len(paths), generator=torch.Generator().manual_seed(0))
    return model, {
        "input": torch.stack([transform(Image.open(paths[i]).convert("RGB")) for i in order])
    }


def create_subject(name: str, real_data: Path, cache: Path) -> Subject:
    """Export and quantize the model, unless an earlier run left the files in `cache`."""
    is_text = MODELS[name] == TEXT_MODEL
    model, inputs = (
        load_text_model() if is_text else load_image_model(MODELS[name], real_data / "imagenet500")
    )
    subject = Subject(cache / f"{name}.onnx", cache / f"{name}_int8.onnx", inputs)
    if not subject.int8_path.exists():
        torch.onnx.export(
            model,
            tuple(subject.select_rows(0, 2).values()),
            subject.float_path,
            input_names=list(inputs),
            dynamic_shapes=tuple({0: "batch"} for _ in inputs),
            verbose=False,
        )
        quantization.quantize_static(
            subject.float_path,
            subject.int8_path,
            Reader(subject.select_rows(0, CALIBRATION_COUNT)),
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
        )
    return subject


def repair_with_dnnfl(subject: Subject, search: Inputs, directory: Path) -> Outcome:
    model, reference = dnnfl.load_model(subject.int8_path), dnnfl.load_model(subject.float_path)
    data = search if len(search) > 1 else search["input"]
    result = dnnfl.repair(model, data, reference=reference, max_drop=MAX_DROP)
    result.save(path := directory / "repaired.onnx")
    details = (
        f"{len(result.removed)} removed, {len(result.narrowed)} narrowed, {len(result.equalized)} "
        f"equalized and {len(result.rerounded)} rerounded of {result.quantizer_count} quantizers; "
        f"held out {result.after:.1%}; {len(result.float_nodes)} float_nodes; "
        f"{len(result.nodes_to_exclude)} nodes_to_exclude"
    )
    return Outcome(path.read_bytes(), details)


def repair_with_sqnr(subject: Subject, search: Inputs, directory: Path) -> Outcome:
    qdq_loss_debug.modify_model_output_intermediate_tensors(
        subject.int8_path, augmented := directory / "augmented.onnx"
    )
    reader = Reader({name: tensor[:RANKING_COUNT] for name, tensor in search.items()})
    matching = qdq_loss_debug.create_activation_matching(
        qdq_loss_debug.collect_activations(str(augmented), reader)
    )
    compute_sqnr = qdq_loss_debug.compute_signal_to_quantization_noice_ratio
    sqnr = {name: compute_sqnr(m["pre_qdq"], m["post_qdq"]) for name, m in matching.items()}
    model, reference = dnnfl.load_model(subject.int8_path), dnnfl.load_model(subject.float_path)
    half = {name: tensor[: SEARCH_COUNT // 2] for name, tensor in search.items()}
    expected = predict_classes(subject.float_path, half)
    examples = TensorTree(half)[:2]
    with models.borrowed(model), models.borrowed(reference):
        traces = models.trace(model, examples), models.trace(reference, examples)
        backend = open_backend(model, traces[0], reference, traces[1])
    assert isinstance(backend, OnnxBackend)

    def get_sqnr(quantizer: Any) -> float:
        name = get_operand(model.program.producers[quantizer.tensors[0]])
        return sqnr.get(name.removesuffix("_QuantizeLinear_Input"), np.inf)

    order = sorted((q for q in backend.quantizers if q.kind == "activation"), key=get_sqnr)

    @functools.cache
    def remove_first(count: int) -> Outcome:
        plan = backend.create_removal_plan(order[:count])
        backend.edit_graph(plan).save(path := directory / "sqnr.onnx")
        return Outcome(path.read_bytes(), f"removed the first {count} of {len(order)}")

    low, high = 0, len(order)
    while high > max(low + 1, 1.1 * low):
        middle = (low + high) // 2
        is_met = np.mean(predict_classes(remove_first(middle).model, half) != expected) <= MAX_DROP
        low, high = (low, middle) if is_met else (middle, high)
    return remove_first(high)


def count_dequantized_inputs(model: onnx.ModelProto) -> dict[str, int]:
    """For each node that computes, the number of its inputs that were quantized."""
    nodes = model.graph.node
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    return {node.name: len(dequantized.intersection(node.input)) for node in nodes}


def repair_with_nncf(subject: Subject, search: Inputs, directory: Path) -> Outcome:
    import nncf

    half = {name: tensor[: SEARCH_COUNT // 2] for name, tensor in search.items()}
    items = list(zip(list_feeds(half, 1), predict_classes(subject.float_path, half), strict=True))

    def compute_agreement(model: onnx.ModelProto, items: Any) -> tuple[float, list[float]]:
        """Given a value for each input, NNCF calls this once per model."""
        session = onnxruntime.InferenceSession(model.SerializeToString())
        values = [float(session.run(None, feed)[0].argmax() == top) for feed, top in items]
        return float(np.mean(values)), values

    is_transformer = subject.float_path.stem in ("distilbert", "deit")
    model = nncf.quantize_with_accuracy_control(
        onnx.load(subject.float_path),
        nncf.Dataset(list(list_feeds(subject.select_rows(0, CALIBRATION_COUNT), 1))),
        nncf.Dataset(items, lambda item: item[0]),
        compute_agreement,
        max_drop=MAX_DROP,
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=CALIBRATION_COUNT,
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
        advanced_quantization_parameters=nncf.AdvancedQuantizationParameters(
            overflow_fix=nncf.OverflowFix.ENABLE
        ),
        advanced_accuracy_restorer_parameters=nncf.AdvancedAccuracyRestorerParameters(
            num_ranking_workers=1,
            intermediate_model_dir=str(directory),
        ),
    )
    before = count_dequantized_inputs(onnx.load(directory / "intermediate_model.onnx"))
    after = count_dequantized_inputs(model)
    reverted_count = sum(after.get(name, 0) < count for name, count in before.items())
    details = f"reverted {reverted_count} of the {sum(map(bool, before.values()))} it quantized"
    return Outcome(model.SerializeToString(), details)


def count_float_operations(path: Path) -> tuple[int, int]:
    """The number of operations with an unquantized operand, and that of all operations.

    Reshapes, and arithmetic on constants and shapes, are no operations. Neither is a ReLU or Clip,
    which runtimes fuse. A bias, or a normalization's parameters, may be in float.
    """
    program = dnnfl.load_model(path).program

    def is_float(step: Any) -> bool:
        is_layer = step.op in ("Conv", "Gemm", "MatMul")
        names = step.inputs[:2] if is_layer else program.variables.intersection(step.inputs)
        writers = (program.producers.get(trace_back(program, name)) for name in names)
        return not all(writer and writer.role == "dequantize" for writer in writers)

    steps = [s for s in program.steps if s.role == "compute" and s.outputs[0] in program.variables]
    steps = [step for step in steps if step.op not in ("Relu", "Clip")]
    return sum(map(is_float, steps)), len(steps)


def describe_file(path: Path, subject: Subject) -> str:
    """Its agreement, operations in float, size, and least CPU time for one input."""
    expected, test = subject.baseline[0], subject.select_rows(TEST_START)
    hit_count = int(np.sum(predict_classes(path, test) == expected))
    session, durations = onnxruntime.InferenceSession(path), []
    for feed in itertools.islice(list_feeds(test, 1), 20):
        start = time.process_time()
        session.run(None, feed)
        durations.append(time.process_time() - start)
    float_count, count = count_float_operations(path)
    return (
        f"{hit_count / len(expected):.1%} ({hit_count} of {len(expected)}); {float_count} of "
        f"{count} operations in float; {path.stat().st_size / 1e6:.1f} MB; "
        f"{1e3 * min(durations):.1f} ms"
    )


METHODS = {"dnnfl": repair_with_dnnfl, "sqnr": repair_with_sqnr, "nncf": repair_with_nncf}


@pytest.fixture(scope="module", params=MODELS)
def subject(request: pytest.FixtureRequest, real_data: Path) -> Subject:
    return create_subject(request.param, real_data, request.config.cache.mkdir("quantization"))


def test_unrepaired(subject: Subject, note: Callable[[str], None]) -> None:
    description = describe_file(subject.int8_path, subject)
    note(f"{subject.float_path.stem}, int8: {description}; a pass is {subject.baseline[1]:.1f} s")


@pytest.mark.parametrize("method", METHODS)
def test_repair(subject: Subject, method: str, tmp_path: Path, note: Callable[[str], None]) -> None:
    if method == "nncf":
        pytest.importorskip("nncf")
    start = time.process_time()
    outcome = METHODS[method](subject, subject.select_rows(CALIBRATION_COUNT, TEST_START), tmp_path)
    seconds = time.process_time() - start
    (path := tmp_path / "final.onnx").write_bytes(outcome.model)
    note(
        f"{subject.float_path.stem}, {method}: {describe_file(path, subject)}; {seconds:.0f} s "
        f"({seconds / subject.baseline[1]:.1f} passes); {outcome.details}"
    )
