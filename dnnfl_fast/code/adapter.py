"""A torch model of source code: its predictions, its mutants, and refactoring as its oracle."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dnnfl_fast import models, mutation
from dnnfl_fast.code.refactoring import Operators
from dnnfl_fast.code.variants import Fitness, Sources, k_time, split_names_and_texts
from dnnfl_fast.data.batches import Batch, convert_to_batch
from dnnfl_fast.errors import InputError, require_count
from dnnfl_fast.fingerprint import fingerprint
from dnnfl_fast.graph.calling import bind_input_name
from dnnfl_fast.mutation import recurrent
from dnnfl_fast.mutation.recurrent.prediction import compute_class_scores
from dnnfl_fast.mutation.tracing import move_to_model
from dnnfl_fast.oracles import Oracle, Relation
from dnnfl_fast.oracles.single_model import Metamorphic
from dnnfl_fast.trees import Tensors, flatten_structure, get_tensors, move_tensors, serialize_rows

Inputs = Tensor | Mapping[str, Tensor]

# At most this many sources are encoded to trace the model when mutants are sampled.
_MAX_EXAMPLE_COUNT = 128


@dataclass(frozen=True)
class Adapter:
    """Makes a classifier a function from sources to scores. The model itself is never changed."""

    model: nn.Module
    encode: Callable[[list[str]], Inputs]
    """From sources to the model's inputs, a row for each: a tensor, or a dictionary of them."""
    padding: int | None = None
    """The token at which no recurrent mutant acts. A model that packs its inputs needs none."""
    batch_size: int = 128

    def __post_init__(self) -> None:
        require_count("batch_size", self.batch_size)

    @classmethod
    def for_transformers(
        cls, model: nn.Module, tokenizer: Any, max_length: int = 512, query: str | None = None
    ) -> "Adapter":
        """Create the adapter of a transformers encoder with a classification head.

        Args:
            model: The encoder.
            tokenizer: Its tokenizer.
            max_length: Sources are truncated to this many tokens.
            query: For code search, a text that is paired with each source.
        """

        def encode(sources: list[str]) -> Inputs:
            texts = [sources] if query is None else [[query] * len(sources), sources]
            token_limit = min(max_length, tokenizer.model_max_length)
            return dict(
                tokenizer(
                    *texts,
                    padding=True,
                    truncation=True,
                    max_length=token_limit,
                    return_tensors="pt",
                )
            )

        return cls(model, encode, batch_size=16)

    def __call__(self, sources: Sources) -> Tensor:
        return self._map_batches(split_names_and_texts(sources)[1], compute_class_scores)

    def mutants(self, examples: Sources, count: int = 90, seed: int = 0) -> list[Any]:
        """Sample recurrent mutants if the model has an LSTM or a GRU, and else weight mutants.

        Args:
            examples: Sources on which the model is traced.
            count: The number of mutants.
            seed: The seed of the random choices.
        """
        texts = split_names_and_texts(examples)[1]
        with self._borrow_model(texts[:: -(-len(texts) // _MAX_EXAMPLE_COUNT)]) as (model, inputs):
            if recurrent.find_recurrent_layers(model):
                return recurrent.sample(
                    model, inputs, count, seed, mask=self._get_token_mask(inputs)
                )
            return mutation.sample(model, inputs, count, seed)

    def fitness(self, mutants: Sequence[Any]) -> Fitness:
        """Create a fitness function for `guided`: the fraction of `mutants` a source kills."""

        def compute_kill_rate(model: nn.Module, inputs: Tensors) -> Tensor:
            if any(isinstance(mutant, recurrent.RecurrentMutant) for mutant in mutants):
                return recurrent.ks1(model, mutants, inputs, self._get_token_mask(inputs))
            labels = mutation.predict(model, mutants, inputs)
            return mutation.label_change_rate(labels, compute_class_scores(model, inputs).argmax(1))

        return lambda sources: self._map_batches(
            split_names_and_texts(sources)[1], compute_kill_rate
        )

    def relation(
        self,
        sources: Sources,
        times: int = 5,
        seed: int = 0,
        operators: Operators = None,
        standalone: bool = False,
    ) -> tuple[Inputs, Oracle]:
        """Create a test in which a source fails if its variant is predicted as another class.

        The arguments are those of `k_time`.

        Returns:
            The data and the oracle to pass to `localize` or `collect`.
        """
        variants = k_time(
            sources, times=times, seed=seed, operators=operators, standalone=standalone
        )
        count = len(variants.variants)
        # One call, so that both are padded to one length.
        encoded, batch = self._encode_sources(
            [*split_names_and_texts(sources)[1], *variants.sources]
        )
        inputs = (
            {k: v[:count] for k, v in encoded.items()}
            if isinstance(encoded, Mapping)
            else encoded[:count]
        )
        return inputs, _RefactoringOracle(batch.inputs[:count], batch.inputs[count:])

    def _encode_sources(self, sources: list[str]) -> tuple[Inputs, Batch]:
        try:
            inputs = self.encode(sources)
        except Exception as error:
            raise InputError(f"encode failed: {type(error).__name__}: {error}") from error
        if not isinstance(inputs, Tensor | Mapping) or len(
            batch := convert_to_batch(inputs)
        ) != len(sources):
            raise InputError(
                "encode must return a tensor, or a dictionary of them, with a row per source"
            )
        return inputs, batch

    @contextlib.contextmanager
    def _borrow_model(self, sources: list[str]) -> Iterator[tuple[nn.Module, Tensors]]:
        """The borrowed model, and the encoded `sources` on its device."""
        batch = self._encode_sources(sources)[1]
        with models.borrowed(models.unwrap_model(self.model)) as model:
            if batch.input_name:
                bind_input_name(model, batch.input_name)
            yield model, move_to_model(model, batch.inputs)

    def _map_batches(
        self, sources: list[str], function: Callable[[nn.Module, Tensors], Tensor]
    ) -> Tensor:
        """Apply `function` to batches of `sources`, sorted by length to minimize padding."""
        order, results = torch.tensor([len(source) for source in sources]).argsort(stable=True), []
        for rows in order.split(self.batch_size):
            with self._borrow_model([sources[row] for row in rows.tolist()]) as model_and_inputs:
                results.append(function(*model_and_inputs).cpu())
        return torch.cat(results)[order.argsort()]

    def _get_token_mask(self, inputs: Tensors) -> Tensor | None:
        """The positions that hold no `padding` token, in the first tensor of `inputs`."""
        return None if self.padding is None else next(iter(get_tensors(inputs))) != self.padding


class _RefactoringOracle(Metamorphic):
    """An input's follow-up is looked up by its content, so the inputs may come in any order."""

    def __init__(self, originals: Tensors, variants: Tensors) -> None:
        super().__init__(Relation("refactor", self._look_up_variants, on_pixels=False), None)
        self.identity = fingerprint(originals, variants)
        self._row_indices = {key: index for index, key in enumerate(_get_row_keys(originals))}
        self._variants = variants

    def _look_up_variants(self, inputs: Any) -> Any:
        tree = flatten_structure(inputs)
        try:
            indices = [self._row_indices[key] for key in _get_row_keys(tree)]
        except KeyError:
            raise InputError(
                "oracle 'refactor' accepts only the inputs that Adapter.relation returned with it"
            ) from None
        variants = move_tensors(self._variants[indices], tree.device)
        return variants if isinstance(variants, Tensor) else variants.unflatten()


def _get_row_keys(inputs: Tensors) -> list[bytes]:
    tree = flatten_structure(inputs) if isinstance(inputs, Tensor) else inputs
    return [row.tobytes() for row in serialize_rows(tree).cpu().numpy()]
