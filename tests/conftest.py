import importlib.util
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from PIL import Image

from dnnfl_fast import kernels
from dnnfl_fast.harness import input_search

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

if extension := os.environ.get("DNNFL_TEST_EXTENSION"):
    spec = importlib.util.spec_from_file_location("dnnfl_fast._core", extension)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

HAS_GPU = torch.cuda.is_available()
BACKENDS = [
    *(f"native-{name}" for name in kernels.list_instruction_sets()),
    "numba",
    *(["cuda-native", "cuda-cupy"] if HAS_GPU else []),
]
# The packages with thread pools or parallel loops of their own.
THREADED_PACKAGES = ("data", "harness", "kernels", "spectra")


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def set_thread_count(request):
    """`make test` gives torch one thread per worker. Tests of parallel code need two."""
    is_threaded = request.path.parent.name in THREADED_PACKAGES or "backend" in request.fixturenames
    if is_raised := is_threaded and torch.get_num_threads() == 1:
        torch.set_num_threads(2)
    yield
    if is_raised:
        torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def limit_size_search(request, monkeypatch):
    """No model fits the labels of `image_directory`, so each run would try every size up to 224."""
    if "image_directory" in request.fixturenames:
        monkeypatch.setattr(input_search, "COMMON_SIDES", input_search.COMMON_SIDES[:2])


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """Select each available back end in turn, and return its device."""
    prefix, _, suffix = request.param.partition("-")
    device = torch.device("cuda:0" if prefix == "cuda" else "cpu")
    name = suffix if prefix == "cuda" else prefix
    if reason := kernels.get_backend_errors(device)[name]:
        pytest.skip(reason)
    monkeypatch.setenv("DNNFL_BACKEND", name)
    if prefix == "native":
        monkeypatch.setenv("DNNFL_ISA", suffix)
    return device


@pytest.fixture(params=["cpu", *(["cuda"] if HAS_GPU else [])])
def device(request):
    """Each available device type, with TF32 disabled in cuDNN."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield torch.device(request.param)


@pytest.fixture(scope="session")
def real_data():
    if "DNNFL_DATA" not in os.environ:
        pytest.skip("DNNFL_DATA is not set")
    return Path(os.environ["DNNFL_DATA"])


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """61 small images in three class directories."""
    root = tmp_path_factory.mktemp("images")
    random = np.random.default_rng(0)
    for index in range(61):
        class_directory = root / ["cat", "dog", "eel"][index % 3]
        class_directory.mkdir(exist_ok=True)
        coarse = Image.fromarray(random.integers(0, 256, (2, 2, 3), dtype=np.uint8))
        coarse.resize((16, 16)).save(class_directory / f"{index:02}.png")
    return root
