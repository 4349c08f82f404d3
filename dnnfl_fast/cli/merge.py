"""dnnfl merge"""

from argparse import Namespace
from pathlib import Path

from dnnfl_fast.cli import output
from dnnfl_fast.cli.parser import get_given_options
from dnnfl_fast.diagnosis import DeepSbfl, Localization, deep_sbfl, rank_spectrum
from dnnfl_fast.errors import InputError
from dnnfl_fast.harness import checkpoint
from dnnfl_fast.spectra import Spectrum, Sums, storage
from dnnfl_fast.spectra.accumulator import read_finished

_SPECTRUM_FILE = "spectrum.safetensors"


def run(arguments: Namespace) -> int:
    paths = [_find_spectrum(path) for path in arguments.spectra]
    resolved_paths = [path.resolve() for path in paths]
    if len(set(resolved_paths)) < len(paths):
        raise InputError("a spectrum is given twice, and its inputs would count twice")
    if arguments.out and (arguments.out / _SPECTRUM_FILE).resolve() in resolved_paths:
        raise InputError(
            f"--out would overwrite {arguments.out / _SPECTRUM_FILE}, one of the inputs"
        )
    output.prepare_output(arguments)
    accumulator_class = Sums if storage.read(paths[0])[0]["kind"] == Sums.kind else Spectrum
    total = accumulator_class.load(paths[0])
    if isinstance(total, Spectrum) and total.groups:
        raise InputError(
            f"{paths[0]} has groups, which cannot be ranked: in Python, call Spectrum.merge and "
            "select_groups"
        )
    for index, path in enumerate(paths[1:], 1):
        header, tensors = read_finished(path, accumulator_class.kind)
        try:
            total.merge_state(header, tensors, arguments.allow_overlap)
        except InputError as error:
            previous = paths[0] if index == 1 else f"the sum of the {index} spectra before it"
            raise InputError(f"{path} and {previous}: {error}") from error
    result = _rank_suspects(total, arguments, {"spectra": str(len(paths))})
    output.present(result, arguments, rows=arguments.top)
    return 0


def _find_spectrum(path: Path) -> Path:
    """Return `path`, or a directory's spectrum; failing that its checkpoint, to be refused."""
    if not path.is_dir():
        return path
    spectrum_path, checkpoint_path = path / _SPECTRUM_FILE, path / checkpoint.FILE_NAME
    is_unfinished = checkpoint_path.exists() and not spectrum_path.exists()
    return checkpoint_path if is_unfinished else spectrum_path


def _rank_suspects(
    total: Spectrum | Sums, arguments: Namespace, notes: dict[str, str]
) -> Localization:
    method, top = arguments.method, output.get_top_count(arguments)
    if method and (method in deep_sbfl.METHODS) != isinstance(total, Sums):
        content = "Deep-SBFL's sums" if isinstance(total, Sums) else "activation counts"
        raise InputError(f"--method {method} cannot rank these files, which hold {content}")
    if isinstance(total, Spectrum):
        if arguments.exponent is not None:
            raise InputError("--exponent is for Deep-SBFL, but these files hold activation counts")
        return rank_spectrum(total, method or "ochiai", top, notes)
    method = method or (deep_sbfl.BACKWARD if total.treatment else deep_sbfl.FORWARD)
    return DeepSbfl(method, **get_given_options(arguments, "exponent")).rank(total, top, notes)
