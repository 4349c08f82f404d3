"""dnnfl doctor"""

import platform
from argparse import Namespace

import torch

from dnnfl_fast import __version__, kernels
from dnnfl_fast.errors import BackendError
from dnnfl_fast.report import records, terminal
from dnnfl_fast.spectra import Spectrum


def run(arguments: Namespace) -> int:
    facts = {
        "dnnfl-fast": __version__,
        "python": platform.python_version(),
        "torch": f"{torch.__version__}, {torch.get_num_threads()} threads",
        "instruction sets": ", ".join(kernels.list_instruction_sets()) or "none: no extension",
    }
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    results = [_check_device(device, facts) for device in (torch.device("cpu"), *gpus)]
    if not gpus:
        facts["cuda"] = "torch sees no GPU"
    if arguments.json:
        print(records.to_json(facts))
    else:
        terminal.print_facts(facts.items())
    return 0 if any(results) else 2


def _check_device(device: torch.device, facts: dict[str, str]) -> bool:
    """Add each backend's status for `device` to `facts`; return whether the self-test passes."""
    name = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    try:
        backend = kernels.get_backend(device).name
        passed = _run_self_test(device)
        facts[str(device)] = (
            f"{backend} kernels{name}: self-test {'passed' if passed else 'FAILED'}"
        )
    except BackendError as error:
        passed, facts[str(device)] = False, str(error)
    for backend, reason in kernels.get_backend_errors(device).items():
        facts[f"{device} {backend}"] = reason or "available"
    return passed


def _run_self_test(device: torch.device) -> bool:
    activations = torch.randn(9, 3000, generator=torch.Generator().manual_seed(0)).to(device)
    failed = activations[:, 0] > 0
    spectrum = Spectrum()
    spectrum.update({"layer": activations}, failed)
    return torch.equal(spectrum["layer"].ef, (activations[failed] > 0).sum(0))
