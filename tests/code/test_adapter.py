import re

import pytest
import torch

import dnnfl_fast as dnnfl
from dnnfl_fast import InputError, code
from tests.code.models import SOURCES, Namer

pytest.importorskip("tree_sitter_java")


@pytest.fixture
def namer():
    model = Namer()
    return code.Adapter(model, model.encode, batch_size=16)


@pytest.fixture
def encoder():
    """CodeBERT's architecture, tiny and untrained."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<s>", "<pad>", "<unk>", *sorted(set(re.findall(r"\w+|\S", " ".join(SOURCES))))]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.RobertaConfig(
        vocab_size=len(words), num_hidden_layers=1, num_labels=4, initializer_range=1.0, **sizes
    )
    model = transformers.RobertaForSequenceClassification(config)
    return code.Adapter.for_transformers(model, tokenizer, max_length=64, query="sum count")


@pytest.fixture(params=["namer", "encoder"])
def adapter(request):
    return request.getfixturevalue(request.param)


def test_batched_scores_equal_single_source_scores(adapter):
    scores = adapter(SOURCES)
    assert adapter.model.training
    for source, row in zip(SOURCES[:6], scores, strict=False):
        inputs, model = adapter.encode([source]), adapter.model.eval()
        single_scores = model(**inputs).logits if isinstance(inputs, dict) else model(inputs)
        torch.testing.assert_close(row, single_scores[0], atol=1e-3, rtol=1e-3)


def test_fitness_equals_that_of_separate_mutated_models(adapter):
    mutants = adapter.mutants(SOURCES, count=9)
    separate = [code.Adapter(m.apply(adapter.model), adapter.encode) for m in mutants]
    expected = code.killed(adapter, separate)(SOURCES)
    assert adapter.fitness(mutants)(SOURCES).tolist() == pytest.approx(expected)
    assert any(expected)


@pytest.mark.parametrize("method", ["auto", "ochiai"])
def test_localize_fails_the_sources_whose_prediction_changes(adapter, method):
    changed = sum(code.k_time(SOURCES, adapter, times=2, seed=3).changed)
    inputs, oracle = adapter.relation(SOURCES, times=2, seed=3)
    result = dnnfl.localize(adapter.model, inputs, oracle=oracle, method=method, batch_size=7)
    assert result.tests["refactor"][:2] == (len(SOURCES) - changed, changed)
    assert 0 < changed < len(SOURCES)


def test_hidden_unit_that_reacts_to_a_refactoring_is_localized(namer):
    model, word = namer.model.requires_grad_(False), int(namer.encode(["System"]))
    # Unit 7 is zero until it reads `System`, and then stays active and determines the class.
    model.embedding.weight[:, 0], model.embedding.weight[word, 0] = 0, 1
    for weight in model.rnn.parameters():
        weight[7::12] = 0
    model.rnn.weight_ih_l0[[19, 31], 0], model.rnn.bias_ih_l0[19] = torch.tensor([-200.0, 9]), 100
    model.head.weight.zero_()[1, 7] = 1
    inputs, oracle = namer.relation(SOURCES, times=2)
    result = dnnfl.localize(model, inputs, oracle=oracle, layers="rnn", method="tarantula")
    assert (result.suspects[0].layer, result.suspects[0].index) == ("rnn", (7,))


def test_oracle_rejects_unknown_inputs(namer):
    inputs, oracle = namer.relation(SOURCES)
    with pytest.raises(InputError, match="only the inputs that Adapter"):
        dnnfl.collect(namer.model, inputs + 1, oracle=oracle)
    with pytest.raises(InputError, match="a row per source"):
        code.Adapter(namer.model, lambda sources: inputs)(SOURCES[:3])


def test_recurrent_mutants_accept_a_dictionary_of_inputs(namer):
    class DictionaryNamer(Namer):
        def forward(self, tokens, token_types):
            return super().forward(tokens)

    def encode(sources):
        tokens = namer.encode(sources)
        return {"tokens": tokens, "token_types": torch.zeros_like(tokens)}

    adapter = code.Adapter(DictionaryNamer(), encode, padding=0, batch_size=16)
    expected = namer.fitness(namer.mutants(SOURCES, count=9))(SOURCES)
    assert torch.equal(adapter.fitness(adapter.mutants(SOURCES, count=9))(SOURCES), expected)
