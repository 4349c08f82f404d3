"""Creating the oracles that the `oracle` option names."""

from collections.abc import Sequence

from dnnfl_fast.data import Normalization
from dnnfl_fast.errors import InputError, make_unknown_name_error
from dnnfl_fast.oracles.base import Oracle
from dnnfl_fast.oracles.hidden import Explainer, HiddenDefectOracle, HiddenDefects
from dnnfl_fast.oracles.reference import Reference
from dnnfl_fast.oracles.relations import DEFAULT_RELATIONS, RELATIONS, Relation
from dnnfl_fast.oracles.single_model import Custom, Labels, Metamorphic, OracleFunction

_OracleSpec = str | Relation | HiddenDefects | Oracle | OracleFunction
Oracles = _OracleSpec | Sequence[_OracleSpec]
_HIDDEN_DEFECT_ORACLES = {"hidden": HiddenDefects()} | {
    f"hidden-{n}": HiddenDefects(n) for n in RELATIONS
}


def create_oracles(
    requested: Oracles | None,
    has_targets: bool,
    reference: Reference | None,
    normalization: Normalization | None,
    exact: bool = False,
) -> list[Oracle]:
    """Create the oracles that the `oracle` option names.

    Args:
        requested: The option. By default the reference, else the labels, else the relations.
        has_targets: Whether the data has labels, or the task needs none.
        reference: The reference oracle, if a reference was given.
        normalization: The inputs' normalization, for relations that work on pixels.
        exact: Whether explanations must use the model's own operations.
    """
    if requested is None:
        requested = "reference" if reference else "labels" if has_targets else "relations"
    oracles: list[Oracle] = []
    explainers: dict[int, Explainer] = {}
    pending = list(requested) if isinstance(requested, list | tuple) else [requested]
    while pending:
        item = pending.pop(0)
        if isinstance(item, Oracle):
            oracles.append(item)
        elif isinstance(item, Relation):
            oracles.append(Metamorphic(item, normalization))
        elif isinstance(item, HiddenDefects):
            # Relations share an explainer, so that an original image is explained once.
            new_explainer = Explainer(normalization, item.steps, exact)
            explainer = explainers.setdefault(item.steps, new_explainer)
            oracles += [
                HiddenDefectOracle(r, explainer, item.min_iou) for r in item.list_relations()
            ]
        elif callable(item):
            oracles.append(Custom(item))
        elif not isinstance(item, str):
            raise InputError(f"oracle must be a name, a Relation or a function, got {item!r}")
        elif "," in item or item == "relations":
            pending[:0] = map(str.strip, item.split(",")) if "," in item else DEFAULT_RELATIONS
        elif item in RELATIONS:
            pending.insert(0, RELATIONS[item])
        elif item in _HIDDEN_DEFECT_ORACLES:
            pending.insert(0, _HIDDEN_DEFECT_ORACLES[item])
        elif item == "labels":
            if not has_targets:
                raise InputError("oracle 'labels' needs labels, and the data has none")
            oracles.append(Labels())
        elif item == "reference":
            if reference is None:
                raise InputError("oracle 'reference' needs a reference model")
            oracles.append(reference)
        else:
            known = ["labels", "reference", "relations", *RELATIONS, "hidden", "hidden-RELATION"]
            raise make_unknown_name_error("oracle", item, known)
    names = [oracle.name for oracle in oracles]
    if not names or len(set(names)) < len(names):
        raise InputError(f"oracle must name one or more different oracles, got {names}")
    return oracles
