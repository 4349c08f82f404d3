"""Tasks, data formats and the `Spectrum` back end at two sizes, in CPU milliseconds.

    python -m benchmarks.bench_features [NAME...] [--count N]

The models are tiny, so the times are those of everything around the forward pass. A command runs
in this process, without its start-up. A growth of up to 10 is linear.
"""

import argparse
import contextlib
import io
import json
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import save_model
from torch import nn

import dnnfl_fast as dnnfl
from benchmarks.baselines import measure_cpu_seconds
from dnnfl_fast import cli

SIDE, CLASS_COUNT = 32, 4
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{index}" for index in range(95))]
Calls = dict[str, Callable[[], object]]


def build_segmenter() -> nn.Module:
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, 2, 1), nn.ReLU()
    return nn.Sequential(*layers, nn.Conv2d(16, CLASS_COUNT, 1)).eval()


def build_scorer() -> nn.Module:
    return nn.Sequential(*build_segmenter(), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()


def save_models(directory: Path) -> None:
    """Write a language model, a detector, and the scorer's weights with a layer negated."""
    config = transformers.GPT2Config(
        vocab_size=len(WORDS), n_embd=16, n_layer=1, n_head=2, bos_token_id=2, eos_token_id=3
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(directory / "language")
    tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(WORDS)})
    tokenizer.save_pretrained(directory / "language")
    config = transformers.YolosConfig(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        image_size=[SIDE, SIDE],
        num_detection_tokens=10,
        id2label={index: f"c{index}" for index in range(CLASS_COUNT)},
    )
    transformers.YolosForObjectDetection(config).save_pretrained(directory / "detector")
    processor = transformers.YolosImageProcessor(size={"shortest_edge": SIDE, "longest_edge": 48})
    processor.save_pretrained(directory / "detector")
    faulty = build_scorer()
    faulty[2].weight.data.neg_()
    save_model(build_scorer(), str(directory / "original.safetensors"))
    save_model(faulty, str(directory / "faulty.safetensors"))


def save_data(directory: Path, count: int) -> None:
    """Write `count` random images with labels for every task, and as many lines of text."""
    generator = np.random.default_rng(0)
    pixels = generator.integers(256, size=(count, SIDE, SIDE, 3), dtype=np.uint8)
    labels = generator.integers(CLASS_COUNT, size=count)
    np.savez(directory / "arrays.npz", images=pixels, labels=labels)
    rows, lines = ["file,label,tags,a,b,c,d"], []
    for name in ("images", "masks"):
        (directory / name).mkdir()
    for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        Image.fromarray(image).save(directory / "images" / f"{index}.jpg")
        Image.fromarray(image[..., 0] % CLASS_COUNT).save(directory / "masks" / f"{index}.png")
        values = ",".join(map(str, generator.random(CLASS_COUNT)))
        rows.append(f"{index}.jpg,{label},{label}|{(label + 1) % CLASS_COUNT},{values}")
        lines.append(" ".join(generator.choice(WORDS[5:], generator.integers(5, 60))))
    (directory / "table.csv").write_text("\n".join(rows))
    (directory / "texts.txt").write_text("\n".join(lines))
    coco = {
        "images": [{"id": index, "file_name": f"{index}.jpg"} for index in range(count)],
        "annotations": [
            {"image_id": index, "category_id": int(label), "bbox": [corner, corner, 9, 9]}
            for index, label in enumerate(labels)
            for corner in (1, 8, 15)
        ],
        "categories": [{"id": index, "name": f"c{index}"} for index in range(CLASS_COUNT)],
    }
    (directory / "coco.json").write_text(json.dumps(coco))


def run_command(*arguments: str) -> None:
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as log,
    ):
        status = cli.main(list(arguments))
    assert status in (0, 1), log.getvalue()


def create_command_calls(models: Path, data: Path) -> Calls:
    """`localize --out` for each task and format, by a formula and by the default diagnosis."""
    scorer, images = f"{__file__}:build_scorer", [f"{data}/images", "--resize", str(SIDE)]
    table = [*images, "--labels", f"{data}/table.csv", "--label-column"]
    faulty = [scorer, f"{data}/arrays.npz", "--weights", f"{models}/faulty.safetensors"]
    cases = {
        "arrays": [scorer, f"{data}/arrays.npz"],
        "table": [scorer, *table, "label"],
        "multilabel": [scorer, *table, "tags"],
        "regression": [scorer, *table, "a,b,c,d", "--task", "regression"],
        "embedding": [scorer, *table, "label", "--task", "embedding"],
        "segmentation": [f"{__file__}:build_segmenter", *images, "--labels", f"{data}/masks"],
        "detection": [f"transformers:{models}/detector", images[0], f"--labels={data}/coco.json"],
        "text": [f"transformers:{models}/language", f"{data}/texts.txt"],
        "reference": [
            *faulty,
            "--reference",
            scorer,
            "--reference-weights",
            f"{models}/original.safetensors",
        ],
    }
    calls: Calls = {}
    for name, arguments in cases.items():
        localize = partial(run_command, "localize", *arguments, "--out", f"{data}/out-{name}")
        calls |= {f"{name}:ochiai": partial(localize, "--method", "ochiai"), name: localize}
    return calls


def create_backend_calls(count: int) -> Calls:
    """Each kind of `Spectrum.update`, and a recorder, in batches of 50."""
    model, batches = build_scorer(), torch.randn(count, 3, SIDE, SIDE).split(50)
    tokens, failed = torch.randn(50, 64, 128), torch.arange(50) % 4 == 0
    mask, token_failed = torch.rand(2, 50, 64) < 0.7

    def update(options: dict, activations: object, outcomes: object, **arguments: object) -> None:
        spectrum = dnnfl.Spectrum(**options)
        for _ in batches:
            spectrum.update({"x": activations}, outcomes, channel_axis=-1, **arguments)
        ranked = spectrum.select_groups(0) if "groups" in options else spectrum
        ranked.top(100, lambda ef, ep, nf, np: ef - ep / 3)

    @torch.no_grad()
    def run_model(layers: list[str]) -> None:
        context = dnnfl.Spectrum().attach(model, layers) if layers else contextlib.nullcontext()
        with context as recorder:
            for batch in batches:
                outputs = model(batch)
                if recorder:
                    recorder.update(outputs.argmax(1) != 0)

    channel = {"unit": "channel"}
    return {
        "update": partial(update, {}, tokens, failed),
        "update:numpy": partial(update, {}, tokens.numpy(), failed.numpy()),
        "update:thresholds": partial(update, {"threshold": {"x": tokens[0, 0]}}, tokens, failed),
        "update:mask": partial(update, {}, tokens, failed, mask=mask),
        "update:tokens": partial(update, {}, tokens, token_failed, mask=mask),
        "update:groups": partial(update, {"groups": 10}, tokens, torch.arange(50) % 10),
        "update:channels": partial(update, channel, tokens, failed),
        "update:channels,tokens": partial(update, channel, tokens, token_failed, mask=mask),
        "forward": partial(run_model, []),
        "attach": partial(run_model, ["1", "3"]),
    }


@contextlib.contextmanager
def create_calls(counts: tuple[int, ...]) -> Iterator[list[Calls]]:
    with tempfile.TemporaryDirectory() as name:
        save_models(root := Path(name))
        calls = []
        for count in counts:
            (data := root / str(count)).mkdir()
            save_data(data, count)
            calls.append(create_command_calls(root, data) | create_backend_calls(count))
        yield calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--count", type=int, default=300, help="the smaller number of inputs")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with create_calls((arguments.count, 10 * arguments.count)) as (small, large):
        for name in arguments.names or small:
            # The first call imports what it needs.
            _, first, second = map(measure_cpu_seconds, (small[name], small[name], large[name]))
            print(f"{name}: {1e3 * first:,.0f}, {1e3 * second:,.0f} ({second / first:.1f})")


if __name__ == "__main__":
    main()
