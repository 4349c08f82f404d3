"""dnnfl repair"""

from argparse import Namespace
from pathlib import Path

from dnnfl_fast.api import repair
from dnnfl_fast.cli import inputs, output
from dnnfl_fast.cli.parser import get_given_options
from dnnfl_fast.cli.running import open_run_options
from dnnfl_fast.repairs import validate_checkpoint_path
from dnnfl_fast.repairs.quantization_result import QuantizationRepair


def run(arguments: Namespace) -> int:
    model, data = inputs.load_model_and_data(arguments)
    reference = inputs.load_reference(arguments)
    checkpoint = arguments.out / "repaired.safetensors"
    if arguments.max_drop is None:
        validate_checkpoint_path(checkpoint, model.state_dict())
    else:
        for suffix in (".onnx", ".onnx.data", ".pt2", ".pt"):
            validate_checkpoint_path(checkpoint.with_suffix(suffix), {})
    with open_run_options(
        arguments, "training runs" if arguments.max_drop is None else "models"
    ) as options:
        options |= {
            "oracle": arguments.oracle,
            "reference": reference,
            "layers": arguments.layers,
        }
        result = repair(
            model,
            data,
            arguments.suspects and [_parse_suspect(text) for text in arguments.suspects],
            baselines=not arguments.no_baselines,
            **get_given_options(arguments, "steps seed max_drop"),
            **options,
        )
    is_saved = result.repaired
    if isinstance(result, QuantizationRepair):
        # If the target is missed, the best model found is still written.
        checkpoint = checkpoint.with_suffix(result.suffix)
        is_saved = result.repaired or bool(result.suspects)

    def write_weights(staging_directory: Path) -> None:
        if is_saved:
            validate_checkpoint_path(checkpoint, {})
            result.save(staging_directory / checkpoint.name)

    saved_path = checkpoint if is_saved else None
    output.present(result, arguments, write_weights, checkpoint=saved_path)
    return output.check_gates(result, arguments, unrepaired=not result.repaired)


def _parse_suspect(text: str) -> tuple[str, tuple[int, ...]]:
    layer, _, channel = text.rpartition(":")
    return (layer, (int(channel),)) if layer and channel.isdecimal() else (text, ())
