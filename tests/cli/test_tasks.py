"""Each task from the command line, with tiny models and the task's usual files."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import dnnfl_fast as dnnfl
from dnnfl_fast.cli import main
from dnnfl_fast.cli.grammar.options import TASK_NAMES
from dnnfl_fast.data import Shard, open_source
from dnnfl_fast.models import choose_recipe
from dnnfl_fast.models.tokenization import bind_tokenizer

IMAGE_COUNT = 12
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
TEXTS = ["a b c", "d, e f g " * 9, "h a", "b b c d"]
PIXELS = "--mean 0 --std 1 --resize 8".split()


def build_segmenter():
    """Scores the foreground where the red channel exceeds 0.5."""
    model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.ReLU(), nn.Conv2d(2, 1, 1))
    with torch.no_grad():
        model[0].weight.copy_(torch.eye(2, 3)[..., None, None])
        model[0].bias.zero_()
        model[2].weight.copy_(torch.tensor([8.0, 0]).view(1, 2, 1, 1))
        model[2].bias.fill_(-4)
    return model


def build_scorer():
    """One logit: positive if the mean red exceeds 0.5."""
    return nn.Sequential(build_segmenter(), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def build_channel_scorer():
    """A logit per channel: positive if its mean exceeds 0.5."""
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    with torch.no_grad():
        model[0].weight.copy_(8 * torch.eye(3)[..., None, None])
        model[0].bias.fill_(-4)
    return model


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Odd images are yellow and even ones blue. Each kind of label is wrong for image 1 alone."""
    root = tmp_path_factory.mktemp("tasks")
    rows = []
    for index in range(IMAGE_COUNT):
        is_yellow, label = index % 2, index % 2 and index != 1
        image = Image.new("RGB", (8, 8), "yellow" if is_yellow else "blue")
        for directory, content in (
            ("images", image),
            (f"classes/{'yellow' if label else 'blue'}", image),
            ("masks", Image.new("L", (8, 8), 255 * label)),
        ):
            (root / directory).mkdir(parents=True, exist_ok=True)
            content.save(root / directory / f"{index}.png")
        names = "0|1" if label else "2"
        rows.append(f"{index}.png,{names},{3.9 if label else -3.9},{label:d},{label:d},{1 - label}")
    (root / "table.csv").write_text("\n".join(["file,tags,value,r,g,b", *rows]))
    (root / "texts.txt").write_text("\n".join(TEXTS))
    records = [f'"{text}",{"no" if index else "yes"}' for index, text in enumerate(TEXTS)]
    (root / "texts.csv").write_text("\n".join(["sentence,label", *records]))
    return root


@pytest.fixture
def run(capsys, root, monkeypatch):
    monkeypatch.chdir(root)

    def run_command(*arguments):
        status = main(["localize", *map(str, arguments), "--method", "ochiai", "--json"])
        output = capsys.readouterr()
        assert status == 0, output.err
        return json.loads(output.out)

    return run_command


def save_text_model(class_name, directory):
    import transformers

    if class_name.startswith("GPT2"):
        config = transformers.GPT2Config(
            vocab_size=len(WORDS),
            n_embd=8,
            n_layer=1,
            n_head=2,
            n_positions=48,
            bos_token_id=2,
            eos_token_id=3,
        )
    else:
        config = transformers.BertConfig(
            vocab_size=len(WORDS),
            hidden_size=8,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=8,
            max_position_embeddings=48,
            id2label={0: "yes", 1: "no"},
        )
    model = getattr(transformers, class_name)(config).eval()
    model.save_pretrained(directory)
    tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(WORDS)})
    tokenizer.save_pretrained(directory)
    return model, tokenizer


def test_task_option_lists_every_task():
    assert list(dnnfl.tasks.TASKS) == TASK_NAMES


@pytest.mark.parametrize(
    ("task", "factory", "arguments"),
    [
        ("segmentation", "build_segmenter", "images --labels masks"),
        ("binary", "build_scorer", "classes"),
        ("regression", "build_scorer", "images --labels table.csv --label-column value"),
        ("multilabel", "build_channel_scorer", "images --labels table.csv --label-column tags"),
        ("multilabel", "build_channel_scorer", "images --labels table.csv --label-column r,g,b"),
        ("embedding", "build_channel_scorer", "classes --task embedding"),
    ],
)
def test_image_task_fails_only_the_mislabeled_input(run, task, factory, arguments):
    result = run(f"{__file__}:{factory}", *arguments.split(), *PIXELS)
    assert result["notes"]["task"].startswith(task)
    assert (result["passed"], result["failed"]) == (IMAGE_COUNT - 1, 1)


def test_tolerance_applies_to_regression(run):
    arguments = "images --labels table.csv --label-column value --tolerance 0.01"
    result = run(f"{__file__}:build_scorer", *arguments.split(), *PIXELS)
    assert result["failed"] == IMAGE_COUNT


def test_npz_vectors_are_multilabel_targets(run, tmp_path):
    labels = np.array([[1, 1, 0], [0, 0, 1], [1, 0, 1]])
    images = np.broadcast_to(labels[[0, 1, 1], :, None, None], (3, 3, 4, 4)).astype(np.float32)
    np.savez(tmp_path / "d.npz", x=images, y=labels)
    result = run(f"{__file__}:build_channel_scorer", tmp_path / "d.npz")
    assert (result["passed"], result["failed"]) == (2, 1)


def test_transformers_detector_reads_coco(run, tmp_path):
    import transformers

    config = transformers.YolosConfig(
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        image_size=[32, 32],
        num_detection_tokens=3,
        id2label={0: "cat", 1: "dog", 2: "eel"},
    )
    transformers.YolosForObjectDetection(config).save_pretrained(tmp_path)
    size = {"shortest_edge": 32, "longest_edge": 48}
    transformers.YolosImageProcessor(size=size).save_pretrained(tmp_path)
    coco = {
        "images": [{"id": index, "file_name": f"{index}.png"} for index in range(4)],
        "annotations": [{"image_id": 0, "category_id": 9, "bbox": [1, 1, 4, 4]}],
        "categories": [{"id": 9, "name": "dog"}],
    }
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    result = run(f"transformers:{tmp_path}", "images", "--labels", tmp_path / "coco.json")
    assert result["notes"]["labels"] == "by the model's class names (dog=1)"
    # No score of the untrained model reaches 0.5, so only the image with an object fails.
    assert (result["passed"], result["failed"]) == (3, 1)


def test_text_classifier_equals_unpadded_predictions(run, tmp_path):
    model, tokenizer = save_text_model("BertForSequenceClassification", tmp_path)
    logits = torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in TEXTS])
    result = run(f"transformers:{tmp_path}", "texts.csv")
    assert result["failed"] == (logits.argmax(1) != torch.tensor([0, 1, 1, 1])).sum()
    assert result["passed"] + result["failed"] == len(TEXTS)


@pytest.mark.parametrize("class_name", ["GPT2LMHeadModel", "BertForMaskedLM"])
def test_language_model_reads_lines(run, tmp_path, class_name):
    save_text_model(class_name, tmp_path)
    result = run(f"transformers:{tmp_path}", "texts.txt")
    assert result["notes"]["task"] == f"language-model (the model is a {class_name})"
    assert result["passed"] + result["failed"] == len(TEXTS)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_each_line_ending_separates_inputs(tmp_path, newline):
    _, tokenizer = save_text_model("BertForMaskedLM", tmp_path)
    (path := tmp_path / "t.txt").write_text("a b\n\nc\n", newline=newline)
    source = open_source(dnnfl.TextFile(path, tokenizer=tokenizer), None, None, 0)
    assert [source.get_input_name(index) for index in range(source.size)] == ["line 1", "line 3"]


def test_padding_and_masking_are_independent_of_batch_size(root, tmp_path):
    model, tokenizer = save_text_model("BertForMaskedLM", tmp_path)
    spec = bind_tokenizer(model, dnnfl.TextFile(root / "texts.txt", tokenizer=tokenizer))
    source = open_source(spec, None, None, 0)

    def read_rows(batch_size):
        batches = source.read_batches(Shard(), batch_size, lambda batch: None)
        pairs = (zip(b.inputs["input_ids"], b.labels, strict=True) for b in batches)
        return [(ids.tolist(), labels.tolist()) for pair in pairs for ids, labels in pair]

    rows = read_rows(1)
    assert rows == read_rows(3)
    assert [len(ids) for ids, _ in rows] == [48, 32, 32, 32]
    assert [source.get_input_name(index) for index in range(2)] == ["line 2", "line 1"]
    ids, labels = map(torch.tensor, rows[1])
    assert (ids == tokenizer.mask_token_id).sum() == 1
    assert ids.where(labels < 0, labels)[:5].tolist() == tokenizer(TEXTS[0]).input_ids


@pytest.mark.parametrize("name", ["lraspp_mobilenet_v3_large", "ssdlite320_mobilenet_v3_large"])
def test_torchvision_head_is_sized_from_checkpoint(tmp_path, name):
    import torchvision

    state = torchvision.models.get_model(name, weights_backbone=None, num_classes=3).state_dict()
    torch.save(state, tmp_path / "w.pt")
    model = dnnfl.load_model(f"torchvision:{name}", tmp_path / "w.pt")
    torch.testing.assert_close(model.state_dict(), state)
    assert choose_recipe(model, None).crop is None
