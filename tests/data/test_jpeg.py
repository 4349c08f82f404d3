import numpy as np
import pytest
import torch
from PIL import Image

from dnnfl_fast.data import DirectorySource, ImageFolder, Recipe, Shard, jpeg, read_ahead

RECIPE = Recipe(40, 32)


def make_photograph(seed, width, height):
    random = np.random.default_rng(seed)
    smooth = Image.fromarray(random.integers(0, 256, (5, 5, 3), np.uint8)).resize((width, height))
    noisy = np.asarray(smooth) + random.normal(0, 12, (height, width, 1))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def write_irregular_files(directory):
    """Files that the device must leave to Pillow."""
    image, exif = make_photograph(0, 90, 60), Image.Exif()
    exif[0x0112] = 6
    image.save(directory / "rotated.jpg", exif=exif)
    image.convert("CMYK").save(directory / "cmyk.jpg")
    image.save(directory / "png.jpg", "PNG")
    (directory / "truncated.jpg").write_bytes((directory / "cmyk.jpg").read_bytes()[:900])
    (directory / "empty.jpg").touch()


@pytest.mark.parametrize(
    "recipe", [RECIPE, Recipe(37, (30, 35), "bicubic"), Recipe((24, 48), None), Recipe(200, 180)]
)
@pytest.mark.parametrize("size", [(150, 101), (64, 133)])
def test_resizing_by_matrices_equals_pillow_up_to_rounding(device, recipe, size):
    image = make_photograph(1, *size)
    actual = jpeg.resize_and_crop(torch.tensor(np.asarray(image), device=device)[None], recipe)
    errors = (actual[0].cpu().float() - recipe.prepare(image)).abs()
    assert actual.shape[1:] == jpeg.get_output_shape(recipe)
    assert errors.max() <= 2 and errors.mean() < 0.25


def test_only_plain_jpeg_files_are_left_compressed(tmp_path):
    write_irregular_files(tmp_path)
    make_photograph(2, 90, 60).save(tmp_path / "plain.JPEG")
    names = [path.name for path in tmp_path.iterdir() if jpeg.read_compressed(path, RECIPE)]
    assert names == ["plain.JPEG"]
    assert jpeg.read_compressed(tmp_path / "plain.JPEG", Recipe(30, 32)) is None


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("workers", [0, 2])
def test_gpu_decoding_equals_pillow_while_the_stream_is_busy(tmp_path, workers):
    """A decoder that ignored stream order would overwrite recycled tensors before their use."""
    pytest.importorskip("nvidia.nvimgcodec")
    write_irregular_files(tmp_path)
    for seed in range(200):
        image = make_photograph(seed, 300 + seed % 3 * 41, 211).convert("RGB" if seed % 9 else "L")
        options = {"progressive": seed % 11 == 0, "subsampling": seed % 3}
        image.save(tmp_path / f"{seed:03}.jpg", **options)
    content = (tmp_path / "001.jpg").read_bytes()
    (tmp_path / "100-headless.jpg").write_bytes(content[:20] + content[-200:])
    folder, device = DirectorySource(ImageFolder(tmp_path), RECIPE, workers), torch.device("cuda:0")

    def read_all():
        copies, skipped = [], []
        for batch in read_ahead(folder.read_batches(Shard(), 16, lambda batch: None), device):
            torch.cuda._sleep(20_000_000)
            copies.append(batch.inputs.to(device, non_blocking=True).float())
            skipped += batch.skipped
        return torch.cat(copies), skipped, batch.inputs.device

    expected, expected_skipped, _ = read_all()
    assert folder.select_decoder(device) == jpeg.NAME
    actual, skipped, last_device = read_all()
    assert (skipped, last_device) == (expected_skipped, device)
    assert (actual - expected).abs().mean((1, 2, 3)).max() < 0.6
