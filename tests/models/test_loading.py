import argparse

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from torch.nn.utils import prune

import dnnfl_fast as dnnfl
from tests import networks

MODEL = f"{networks.__file__}:Residual"


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module.", "model._orig_mod."])
def test_checkpoints_load_with_any_wrapper_prefix(tmp_path, prefix):
    model, inputs = networks.build_resnet(), torch.randn(2, 3, 16, 16)
    state = {prefix + key: value for key, value in model.state_dict().items()}
    extras = {
        "args": argparse.Namespace(out=tmp_path),
        "best": np.float64(1),
        "loss": torch.ones(1),
    }
    torch.save({"state_dict": state} | extras, tmp_path / "w.pt")
    safetensors.torch.save_file(state, tmp_path / "w.safetensors")
    for file in tmp_path.iterdir():
        assert torch.equal(dnnfl.load_model(MODEL, file)(inputs), model(inputs))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (networks.Residual(classes=4).state_dict(), "head.weight"),
        ({"stem.weight": torch.ones(8, 3, 3, 3)}, "stem.bias"),
        (networks.Residual().state_dict() | {"extra": torch.ones(1)}, "extra"),
        (torch.nn.Linear(1, 1), "would run code"),
        ({"epoch": 3}, "holds no state dict"),
        (dict.fromkeys(["teacher", "student"], networks.Residual().state_dict()), "several"),
    ],
)
def test_mismatched_checkpoint_is_rejected(tmp_path, content, message):
    torch.save(content, tmp_path / "w.pt")
    with pytest.raises(dnnfl.InputError, match=message):
        dnnfl.load_model(MODEL, tmp_path / "w.pt")


def test_notes_report_weights_origin(tmp_path, image_directory):
    state = torch.nn.DataParallel(networks.build_resnet()).state_dict()
    torch.save({"ema": networks.Residual().state_dict(), "model": state}, tmp_path / "w.pt")
    result = dnnfl.localize(
        dnnfl.load_model(MODEL, tmp_path / "w.pt"), image_directory, method="ochiai"
    )
    assert result.notes["weights"].endswith("w.pt, under 'model' (not ema), without 'module.'")


def test_single_state_dict_loads_from_any_key(tmp_path):
    model = networks.build_resnet()
    torch.save({"model_state": model.state_dict(), "loss": torch.ones(1)}, tmp_path / "w.pt")
    loaded = dnnfl.load_model(MODEL, tmp_path / "w.pt")
    assert torch.equal(loaded.stem.weight, model.stem.weight)
    assert loaded.weights_origin.endswith("under 'model_state'")


def test_model_name_without_library_is_rejected():
    with pytest.raises(dnnfl.InputError, match="timm:resnet18 or torchvision:resnet18"):
        dnnfl.load_model("resnet18")


def test_pruning_masks_and_a_wrapped_part_load_into_the_plain_model(tmp_path):
    model, inputs = networks.build_resnet(), torch.randn(2, 3, 16, 16)
    prune.l1_unstructured(model.stem, "weight", 0.5)
    expected = model(inputs)
    model.blocks = torch.nn.DataParallel(model.blocks)
    torch.save(model.state_dict(), tmp_path / "w.pt")
    assert torch.equal(dnnfl.load_model(MODEL, tmp_path / "w.pt")(inputs), expected)


def test_checkpoint_from_a_gpu_loads_without_one(tmp_path, monkeypatch):
    model = networks.build_resnet()
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        torch.save(model.state_dict(), tmp_path / "w.pt")
    assert b"cuda:7" in (tmp_path / "w.pt").read_bytes()
    assert torch.equal(dnnfl.load_model(MODEL, tmp_path / "w.pt").stem.weight, model.stem.weight)


@pytest.mark.parametrize("name", ["torchvision:squeezenet1_1", "timm:test_resnet"])
def test_head_is_sized_from_the_checkpoint(tmp_path, name):
    library, _, member = name.partition(":")
    build = timm.create_model if library == "timm" else torchvision.models.get_model
    model, inputs = build(member, num_classes=7).eval(), torch.randn(2, 3, 32, 32)
    torch.save(torch.nn.DataParallel(model).state_dict(), tmp_path / "w.pt")
    loaded = dnnfl.load_model(name, tmp_path / "w.pt")
    assert torch.equal(loaded(inputs), model(inputs))
    assert loaded.recipe.source.startswith("a guess")


@pytest.mark.parametrize("name", ["torchvision:squeezenet1_1", "timm:test_vit"])
def test_random_initialization_is_skipped_with_checkpoint(tmp_path, name):
    library, _, member = name.partition(":")
    build = timm.create_model if library == "timm" else torchvision.models.get_model
    torch.save(build(member, num_classes=7).state_dict(), tmp_path / "w.pt")
    before = torch.get_rng_state()
    dnnfl.load_model(name, tmp_path / "w.pt")
    assert torch.equal(torch.get_rng_state(), before)


def test_fine_tuned_inception_keeps_its_input_scaling_and_its_old_auxiliary_head(tmp_path):
    model = torchvision.models.inception_v3(transform_input=True, init_weights=False).eval()
    model.fc, inputs = torch.nn.Linear(2048, 7), torch.randn(1, 3, 80, 80)
    torch.save(model.state_dict(), tmp_path / "w.pt")
    assert torch.equal(dnnfl.load_model("inception_v3", tmp_path / "w.pt")(inputs), model(inputs))


@pytest.mark.parametrize("module", ["dnnfl_test_net", "dnnfl_test_parts.net"])
def test_two_versions_of_a_project_each_import_their_own_modules(tmp_path, module):
    for width in (2, 3):
        net = tmp_path / f"v{width}" / f"{module.replace('.', '/')}.py"
        net.parent.mkdir(parents=True)
        net.write_text(f"import torch\ndef build(): return torch.nn.Linear({width}, 1)")
        (tmp_path / f"v{width}/model.py").write_text(f"from {module} import build")
    for width in (2, 3, 2):
        assert dnnfl.load_model(f"{tmp_path}/v{width}/model.py:build").in_features == width


def test_model_file_that_exits_is_an_error(tmp_path):
    (tmp_path / "train.py").write_text("raise SystemExit(0)")
    with pytest.raises(dnnfl.InputError, match="SystemExit"):
        dnnfl.load_model(f"{tmp_path}/train.py:build")


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickle_executes_only_with_allow_pickle(tmp_path):
    torch.save({"model": Touches(tmp_path / "ran")}, tmp_path / "trap.pt")
    for arguments in ((MODEL, tmp_path / "trap.pt"), (tmp_path / "trap.pt",)):
        with pytest.raises(dnnfl.InputError, match="--allow-pickle"):
            dnnfl.load_model(*arguments)
    assert not (tmp_path / "ran").exists()
    model = torch.nn.Linear(2, 2)
    torch.save(model, tmp_path / "whole.pt")
    assert torch.equal(dnnfl.load_model(tmp_path / "whole.pt", allow_pickle=True).bias, model.bias)


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", b"PK\3\4 cut short"])
def test_corrupt_checkpoint_is_named(tmp_path, suffix, content):
    (tmp_path / f"w{suffix}").write_bytes(content)
    with pytest.raises(dnnfl.InputError, match="not a readable checkpoint"):
        dnnfl.load_model(MODEL, tmp_path / f"w{suffix}")


def test_transformers_model_has_recipe_of_its_processor(tmp_path, image_directory):
    import transformers
    from PIL import Image

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=3)
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 28}, crop_pct=0.875)
    processor.save_pretrained(tmp_path)
    recipe, file = (
        dnnfl.load_model(f"transformers:{tmp_path}").recipe,
        image_directory / "cat/00.png",
    )
    ours = recipe.normalization.inputs(recipe.read(file).permute(2, 0, 1)[None] / 255)
    theirs = processor(Image.open(file), return_tensors="pt").pixel_values
    torch.testing.assert_close(ours, theirs, atol=0.02, rtol=0)


@pytest.mark.parametrize("name", ["resnet50", "vgg16", "inception_v3"])
def test_named_models_classify_photographs(real_data, tmp_path, name):
    for folder in sorted((real_data / "imagenet500").iterdir())[::25]:
        (tmp_path / folder.name).symlink_to(folder.resolve())
    result = dnnfl.localize(dnnfl.load_model(name), tmp_path, method="ochiai")
    assert result.passed >= 14
    assert result.notes["runner"] == "fused"
