import argparse
import collections
import datetime
import json
import pathlib
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import dnnfl_fast as dnnfl
from dnnfl_fast.evaluation import cifar, presets
from dnnfl_fast.models.checkpoints import load_weights, read_weights

STATE = {"weight": torch.arange(6.0).view(2, 3), "bias": torch.ones(2)}
SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 8, "image_size": 8, "patch_size": 4}


def assert_state_loads(path, **options):
    torch.testing.assert_close(dict(read_weights(path, **options).state), STATE, rtol=0, atol=0)


def get_error_message(path, **options):
    with pytest.raises(dnnfl.InputError) as error:
        read_weights(path, **options)
    return str(error.value).replace(str(path), "PATH")


def build_classifier(config_class=transformers.ViTConfig, labels=("red", "green", "blue")):
    config = config_class(**SIZES, id2label=dict(enumerate(labels)))
    return transformers.AutoModelForImageClassification.from_config(config).eval()


def assert_same_logits(model, expected_model):
    inputs = torch.randn(2, 3, 8, 8)
    assert torch.equal(model(inputs).logits, expected_model(inputs).logits)


@pytest.mark.parametrize(
    "metadata",
    [
        torch.__version__,
        [np.zeros(shape, code) for code in np.typecodes["All"] for shape in (0, (2, 3))],
        [np.float32(1), np.int64(1), np.bool_(True), np.str_("a"), np.datetime64("2020-01-01")],
        np.array(["cat", None]),
        np.random.RandomState(0).get_state(),
        [datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC), datetime.date(2020, 1, 1)],
        [pathlib.Path("runs"), pathlib.PureWindowsPath("C:/runs"), range(3), frozenset([1])],
    ],
    ids=["version", "arrays", "scalars", "objects", "random_state", "dates", "builtins"],
)
def test_metadata_beside_weights_loads_safely(tmp_path, metadata):
    torch.save({"state_dict": STATE, "metadata": metadata}, tmp_path / "last.pt")
    assert_state_loads(tmp_path / "last.pt")


def test_arrays_pickled_by_numpy_1_load_safely(tmp_path):
    torch.save({"model": STATE, "history": [np.zeros(3), np.float64(1)]}, tmp_path / "new.pt")
    with (
        zipfile.ZipFile(tmp_path / "new.pt") as source,
        zipfile.ZipFile(tmp_path / "old.pt", "w") as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"numpy._core", b"numpy.core"))
    assert b"numpy.core.multiarray" in (tmp_path / "old.pt").read_bytes()
    assert_state_loads(tmp_path / "old.pt")


@pytest.mark.filterwarnings("error:Detected pickle protocol")
@pytest.mark.parametrize(
    ("metadata", "save_options", "cause"),
    [
        (None, {"_use_new_zipfile_serialization": False}, "before torch 1.6"),
        (None, {"_use_new_zipfile_serialization": False, "pickle_protocol": 4}, "before torch 1.6"),
        (None, {"pickle_protocol": 4}, "pickle protocol 4"),
        (None, {"pickle_protocol": 5}, "pickle protocol 5"),
        (collections.deque([1]), {}, "collections.deque"),
        (1 << 4000, {}, "pickle instruction"),
    ],
    ids=["legacy", "legacy_protocol_4", "protocol_4", "protocol_5", "class", "instruction"],
)
def test_pickle_only_file_names_its_cause_and_loads_with_allow_pickle(
    tmp_path, metadata, save_options, cause
):
    torch.save({"model": STATE, "metadata": metadata}, tmp_path / "w.pt", **save_options)
    message = get_error_message(tmp_path / "w.pt")
    assert cause in message and "--allow-pickle" in message and "damaged" not in message
    assert_state_loads(tmp_path / "w.pt", allow_pickle=True)


def test_other_valid_formats_are_named_and_not_called_damaged(tmp_path):
    torch.save(STATE, tmp_path / "script.pt")
    with zipfile.ZipFile(tmp_path / "script.pt", "a") as archive:
        archive.writestr("script/constants.pkl", pickle.dumps(()))
    torch.export.save(torch.export.export(nn.Linear(2, 2), (torch.ones(2),)), tmp_path / "w.pt2")
    with tarfile.open(tmp_path / "legacy.pth", "w") as archive:
        for name in ("sys_info", "pickle", "tensors", "storages"):
            archive.addfile(tarfile.TarInfo(name))
    np.savez(tmp_path / "w.npz", weight=np.ones(2))
    (tmp_path / "w.pkl").write_bytes(pickle.dumps({"weight": np.ones(2)}))
    causes = {"script.pt": "TorchScript", "w.pt2": "torch.export", "legacy.pth": "torch 1.6"}
    for name, cause in (causes | {"w.npz": "torch.save", "w.pkl": "torch.save"}).items():
        message = get_error_message(tmp_path / name)
        assert cause in message and "damaged" not in message


def test_format_is_independent_of_file_name(tmp_path):
    safetensors.torch.save_file(STATE, tmp_path / "w.bin")
    torch.save(STATE, tmp_path / "w.safetensors")
    assert_state_loads(tmp_path / "w.bin")
    assert_state_loads(tmp_path / "w.safetensors")


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_truncated_file_is_rejected_at_any_length(tmp_path, save):
    save(STATE, path := tmp_path / "w.pt")
    content = path.read_bytes()
    for length in range(0, len(content), len(content) // 20):
        path.write_bytes(content[:length])
        assert "not a readable checkpoint" in get_error_message(path)


def test_safe_globals_of_caller_are_unchanged(tmp_path):
    torch.save({"model": STATE, "args": argparse.Namespace()}, tmp_path / "valid.pt")
    torch.save(nn.Linear(1, 1), tmp_path / "refused.pt")
    with torch.serialization.safe_globals([argparse.Namespace, np.ndarray]):
        expected = set(torch.serialization.get_safe_globals())
        assert_state_loads(tmp_path / "valid.pt")
        assert "--allow-pickle" in get_error_message(tmp_path / "refused.pt")
        assert set(torch.serialization.get_safe_globals()) == expected


def test_tied_weights_load_from_one_key(tmp_path):
    saved, model = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    saved[1].weight, model[1].weight = saved[0].weight, model[0].weight
    safetensors.torch.save_model(saved, path := tmp_path / "w.safetensors")
    load_weights(model, read_weights(path), path)
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "max_shard_size"),
    [
        ("model.safetensors", "1GB"),
        (".", "1GB"),
        (".", "2KB"),
        ("model.safetensors.index.json", "2KB"),
    ],
)
def test_save_pretrained_checkpoint_supplies_weights_and_classes(tmp_path, name, max_shard_size):
    build_classifier(labels="abcde").config.save_pretrained(tmp_path / "base")
    transformers.ViTImageProcessor(size=8).save_pretrained(tmp_path / "base")
    tuned = build_classifier()
    tuned.save_pretrained(tmp_path / "tuned", max_shard_size=max_shard_size)
    model = dnnfl.load_model(f"transformers:{tmp_path / 'base'}", tmp_path / "tuned" / name)
    assert_same_logits(model, tuned)
    assert model.config.id2label == {0: "red", 1: "green", 2: "blue"}


@pytest.mark.parametrize("config_name", ["ViT", "Beit", "Dinov2", "IJepa"])
def test_renamed_keys_load_into_nested_model_with_replaced_head(tmp_path, config_name):
    tuned, model = (
        build_classifier(getattr(transformers, f"{config_name}Config")) for _ in range(2)
    )
    for each in (tuned, model):
        each.classifier = nn.Linear(each.classifier.in_features, 7)
    tuned.save_pretrained(tmp_path)
    state = safetensors.torch.load_file(tmp_path / "model.safetensors")
    torch.save({f"backbone.{key}": value for key, value in state.items()}, path := tmp_path / "w")
    load_weights(nn.ModuleDict({"backbone": model}), read_weights(path), path)
    assert_same_logits(model, tuned)


@pytest.mark.parametrize("fault", ["missing", "unexpected", "misshapen"])
def test_save_pretrained_checkpoint_loads_strictly(tmp_path, fault):
    build_classifier().save_pretrained(tmp_path)
    state = safetensors.torch.load_file(tmp_path / "model.safetensors")
    key = next(key for key in state if key.endswith("1.attention.attention.query.weight"))
    if fault == "missing":
        del state[key]
    else:
        state[key if fault == "misshapen" else key.replace(".1.", ".9.")] = torch.ones(3, 3)
    torch.save(state, path := tmp_path / "w.pt")
    with pytest.raises(dnnfl.InputError, match=r"[19]\.attention\.(q_proj|attention.query)"):
        load_weights(build_classifier(), read_weights(path), path)


def test_incomplete_sharded_checkpoint_is_named(tmp_path):
    assert "model.safetensors" in get_error_message(tmp_path)
    build_classifier().save_pretrained(tmp_path, max_shard_size="2KB")
    shard = min(tmp_path.glob("*.safetensors"))
    with pytest.raises(dnnfl.InputError, match="pass its directory"):
        load_weights(build_classifier(), read_weights(shard), shard)
    safetensors.torch.save_file(STATE, shard)
    assert f"{shard.name} lacks the key" in get_error_message(tmp_path)
    shard.unlink()
    assert shard.name in get_error_message(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps([]))
    assert "weight_map" in get_error_message(tmp_path)


def test_resnet20_preset_does_not_unpickle_an_unknown_file(tmp_path):
    state = cifar.ResNet20().state_dict()
    torch.save(state, tmp_path / "w.th", _use_new_zipfile_serialization=False)
    with pytest.raises(dnnfl.InputError, match=r"before torch 1\.6"):
        presets.load_resnet20(tmp_path / "w.th")


def test_resnet20_preset_loads_the_published_checkpoint(real_data):
    model = presets.load_resnet20(real_data / "cifar10-resnet20.th")
    expected = safetensors.torch.load_file(real_data / "cifar10-resnet20.safetensors")
    torch.testing.assert_close(model.linear.weight, expected["linear.weight"], rtol=0, atol=0)
