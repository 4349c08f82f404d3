import json

import dnnfl_fast as dnnfl
from tests import networks
from tests.cli.test_processes import build_arguments, start_interpreter


def test_two_processes_give_one_page_with_all_their_failures(image_directory, tmp_path):
    output, errors = start_interpreter(
        build_arguments(image_directory, tmp_path), ranks=2
    ).communicate()
    options = {"method": "ochiai", "oracle": "labels,rotate", "exact": True, "device": "cpu"}
    single_process = dnnfl.localize(networks.build_resnet(), image_directory, **options)
    assert json.loads(output)["confusions"] == single_process.report().record["confusions"], errors
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<pre>dnnfl localize" in page and "<img" in page
