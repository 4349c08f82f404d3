"""Refactoring's speed and safety, and a method-name model, on the JDK's own sources."""

import collections
import contextlib
import copy
import functools
import random
import re
import shutil
import subprocess
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

import dnnfl_fast as dnnfl
from benchmarks.conftest import Compare
from dnnfl_fast import code
from dnnfl_fast.code.syntax import COMMENTS, parse_java

Note = Callable[[str], None]
Examples = list[tuple[str, str]]
"""Pairs of a method's source, with its name masked, and that name."""

NAME_COUNT, MAX_TOKEN_COUNT, TEST_COUNT, AUGMENTED_COUNT = 300, 96, 1000, 1000
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\w\s]")


@pytest.fixture(scope="module")
def jdk() -> Iterator[zipfile.ZipFile]:
    javac = shutil.which("javac")
    archive = Path(javac or "javac").resolve().parents[1] / "lib" / "src.zip"
    if not javac or not archive.exists():
        pytest.skip("needs a JDK and its sources, such as Debian's openjdk-17-source")
    with zipfile.ZipFile(archive) as opened:
        yield opened


def read_java_files(jdk: zipfile.ZipFile, *directories: str) -> dict[str, str]:
    names = (n for n in jdk.namelist() if n.startswith(directories) and n.endswith(".java"))
    return {name: jdk.read(name).decode() for name in sorted(names)}


@pytest.mark.parametrize("shape", ["real classes", "one long method on one line"])
def test_time_is_linear(jdk: zipfile.ZipFile, note: Note, shape: str) -> None:
    array_list_source = jdk.read("java.base/java/util/ArrayList.java").decode()
    block = "for (int i = 0; i < n; i++) { if (i == 2) continue; n += g(i); } "
    rates = []
    for copies in (1, 4, 16, 64):
        source = array_list_source[array_list_source.index("public class") :] * copies
        if shape != "real classes":
            source = f"int f(int n) {{ {block * 100 * copies} return n; }}"
        start = time.perf_counter()
        code.refactor(source, times=5)
        seconds = time.perf_counter() - start
        rates.append(f"{len(source) / 1e3:,.0f} kB {1e6 * seconds / len(source):.2f}")
    note(f"5-time refactoring of {shape}, ms per kB: {', '.join(rates)}")


def test_refactored_libraries_compile(jdk: zipfile.ZipFile, note: Note, tmp_path: Path) -> None:
    directories = (f"java.base/java/{name}/" for name in ("util", "time", "math", "text", "io"))
    result = code.k_time(read_java_files(jdk, *directories), times=5)
    paths = [tmp_path / name for name in result.names]
    for path, source in zip(paths, result.sources, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source.encode())
    patch = ["--patch-module", f"java.base={tmp_path / 'java.base'}", "-d", tmp_path / "classes"]
    command = [
        "javac",
        "-J-XX:TieredStopAtLevel=1",
        "-nowarn",
        "-encoding",
        "UTF-8",
        *patch,
        *paths,
    ]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    counts = collections.Counter(step.operator for v in result.variants for step in v.steps)
    note(f"{len(paths)} files compile after {counts.total():,} refactorings: {dict(counts)}")


def split_words(text: str) -> list[str]:
    return [word.lower() for word in _WORDS.findall(text)]


def extract_methods(source: str) -> Iterator[tuple[str, str]]:
    """Yield each method without comments or annotations and renamed to `f`, and its name."""
    tree = parse_java(source)
    for node in tree.nodes:
        if (
            node.kind == "method_declaration"
            and len(node.walk()) < 3 * MAX_TOKEN_COUNT
            and node.get("body")
        ):
            name, start = tree.get_text(node["name"]), node["type"].start
            leaves = (n for n in node.walk() if len(n.walk()) == 1 and n.start >= start)
            text, position = "", start
            for leaf in leaves:
                if leaf.kind not in COMMENTS:
                    text += " " * (leaf.start > position) + tree.get_text(leaf)
                position = leaf.end
            yield re.sub(rf"\b{re.escape(name)}(?= ?\()", "f", text), name


@pytest.fixture(scope="module")
def corpus(jdk: zipfile.ZipFile, request: pytest.FixtureRequest) -> tuple[Examples, Examples]:
    """Training and test methods with the most frequent names. The splits share no package."""
    if cached := request.config.cache.get("code/corpus", None):
        return cached[0], cached[1]
    results: dict[str, tuple[str, bool]] = {}
    for path, source in read_java_files(jdk, "java.").items():
        held_out = zlib.crc32(path.rpartition("/")[0].encode()) % 6 == 0
        with contextlib.suppress(dnnfl.InputError):
            for text, name in extract_methods(source):
                if 12 <= len(split_words(text)) <= MAX_TOKEN_COUNT * 3 // 4:
                    results.setdefault(text, (name, held_out))
    counts = collections.Counter(name for name, held_out in results.values() if not held_out)
    common = dict(counts.most_common(NAME_COUNT))
    train, test = (
        [
            (text, name)
            for text, (name, is_held_out) in results.items()
            if is_held_out == is_test_split and name in common
        ]
        for is_test_split in (False, True)
    )
    for part in (train, test):
        random.Random(0).shuffle(part)
    request.config.cache.set("code/corpus", [train, test[:TEST_COUNT]])
    return train, test[:TEST_COUNT]


class MethodNameModel(nn.Module):
    def __init__(self, train: Examples) -> None:
        super().__init__()
        counts = collections.Counter(word for text, _ in train for word in split_words(text))
        self.vocabulary = {word: n for n, (word, _) in enumerate(counts.most_common(3000), 2)}
        self.names = sorted({name for _, name in train})
        self.embedding = nn.Embedding(len(self.vocabulary) + 2, 128)
        self.rnn, self.dropout = nn.LSTM(128, 128, batch_first=True), nn.Dropout(0.3)
        self.head = nn.Linear(128, len(self.names))

    def encode(self, sources: list[str]) -> Tensor:
        rows = (
            [self.vocabulary.get(w, 1) for w in split_words(text)[:MAX_TOKEN_COUNT]]
            for text in sources
        )
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        outputs = self.rnn(self.dropout(self.embedding(tokens)))[0]
        scores: Tensor = self.head(self.dropout((outputs - 2 * (tokens == 0)[..., None]).amax(1)))
        return scores


def train_copy(
    model: MethodNameModel, examples: Examples, steps: int, seed: int
) -> MethodNameModel:
    torch.manual_seed(seed)
    model = copy.deepcopy(model).train()
    tokens = model.encode([text for text, _ in examples])
    labels = torch.tensor([model.names.index(name) for _, name in examples])
    optimizer = torch.optim.Adam(model.parameters(), 5e-3, fused=True)
    for step in range(steps):
        batch = torch.randint(len(tokens), (64,))
        optimizer.param_groups[0]["lr"] = 5e-3 * (1 - step / steps)
        optimizer.zero_grad()
        F.cross_entropy(model(tokens[batch]), labels[batch]).backward()
        optimizer.step()
    return model.eval()


@pytest.fixture(scope="module")
def name_model(
    corpus: tuple[Examples, Examples], request: pytest.FixtureRequest
) -> MethodNameModel:
    torch.manual_seed(0)
    model, path = MethodNameModel(corpus[0]), request.config.cache.mkdir("code") / "namer.pt"
    if not path.exists():
        torch.save(train_copy(model, corpus[0], 1200, seed=0).state_dict(), path)
    model.load_state_dict(torch.load(path))
    return model.eval()


def compute_f1(model: MethodNameModel, examples: Examples) -> float:
    """The F1 score over the words of the names, as for code2vec."""
    scores = code.Adapter(model, model.encode)([text for text, _ in examples])
    matched_word_count = total_word_count = 0
    for label, (_, name) in zip(scores.argmax(1).tolist(), examples, strict=True):
        predicted_words, expected_words = (
            set(split_words(model.names[label])),
            set(split_words(name)),
        )
        matched_word_count, total_word_count = (
            matched_word_count + len(predicted_words & expected_words),
            total_word_count + len(predicted_words) + len(expected_words),
        )
    return 200 * matched_word_count / total_word_count


def create_variants(
    model: MethodNameModel, examples: Examples, seed: int, note: Note
) -> dict[str, Examples]:
    texts, names = map(list, zip(*examples, strict=True))
    adapter = code.Adapter(model, model.encode, padding=0)
    fitness = adapter.fitness(adapter.mutants(texts, seed=seed))
    results = {
        "1-time": code.k_time(texts, adapter, times=1, seed=seed),
        "5-time": code.k_time(texts, adapter, times=5, seed=seed),
        "guided": code.guided(texts, fitness, adapter, seed=seed),
    }
    for kind, result in results.items():
        steps, changed = sum(len(v.steps) for v in result.variants), sum(result.changed or ())
        note(f"    {kind} of {len(texts)}: {steps} refactorings change {changed} predictions")
    history = results["guided"].history
    note(f"    the search takes mean KS1 from {history[0]:.4f} to {history[-1]:.4f}")
    return {kind: list(zip(result.sources, names, strict=True)) for kind, result in results.items()}


def test_retraining_on_variants(
    corpus: tuple[Examples, Examples], name_model: MethodNameModel, note: Note
) -> None:
    """The four test sets are made once, from held-out methods, and score every model."""
    train, test = corpus
    note(f"{len(train):,} methods to train on, {len(test):,} to test on")
    tests = {"original": test, **create_variants(name_model, test, 1, note)}
    extras = {
        "originals only": train[:AUGMENTED_COUNT],
        **create_variants(name_model, train[:AUGMENTED_COUNT], 2, note),
    }

    def report_scores(title: str, model: MethodNameModel) -> None:
        note(f"{title}: " + ", ".join(f"{k} {compute_f1(model, v):.1f}" for k, v in tests.items()))

    report_scores("F1 before retraining", name_model)
    for kind, extra in extras.items():
        # Repeated, so that they are about a third of each batch.
        augmented_train = train + extra * (len(train) // len(extra) // 2)
        report_scores(
            f"retrained with {kind}", train_copy(name_model, augmented_train, 250, seed=1)
        )


def test_mutants_of_the_trained_model(
    corpus: tuple[Examples, Examples], name_model: MethodNameModel, compare: Compare
) -> None:
    tokens = name_model.encode([text for text, _ in corpus[1][:32]])
    mutants = dnnfl.mutation.recurrent.sample(name_model, tokens, mask=tokens != 0)
    copies = [mutant.apply(name_model) for mutant in mutants]
    copies = [
        dnnfl.mutation.recurrent.stepped(c) if m.units else c
        for m, c in zip(mutants, copies, strict=True)
    ]
    with torch.no_grad():
        predict = functools.partial(dnnfl.mutation.recurrent.predict, name_model, mutants, tokens)
        compare(
            predict, {"90 stepped copies": lambda: [model(tokens) for model in copies]}, rounds=3
        )


def test_transformers_encoder(corpus: tuple[Examples, Examples], note: Note) -> None:
    """A pretrained encoder, used as CodeBERT would be, with a head fitted for ten method names."""
    transformers = pytest.importorskip("transformers")
    names = [name for name, _ in collections.Counter(n for _, n in corpus[0]).most_common(10)]
    train, test = ([pair for pair in part if pair[1] in names] for part in corpus)
    train, texts = train[:400], [text for text, _ in test[:100]]
    model_id = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(model_id, num_labels=10)
    adapter = code.Adapter.for_transformers(
        model, transformers.AutoTokenizer.from_pretrained(model_id)
    )

    head, model.classifier = model.classifier, nn.Identity()
    features = adapter([text for text, _ in train]).double()
    labels = F.one_hot(torch.tensor([names.index(name) for _, name in train])).double()
    gram = features.T @ features + 0.01 * torch.eye(features.shape[1])
    head.weight.data = torch.linalg.solve(gram, features.T @ labels).T.float().contiguous()
    model.classifier = head

    predicted = adapter(texts).argmax(1).tolist()
    correct_count = sum(
        names[label] == name for label, (_, name) in zip(predicted, test, strict=False)
    )
    inputs, oracle = adapter.relation(texts)
    result = dnnfl.localize(model, inputs, oracle=oracle, method="ochiai", batch_size=16)
    note(
        f"{model_id}: {correct_count} of {len(texts)} names correct, "
        f"{result.tests['refactor'].failed} change under 5-time refactoring; "
        f"first suspect {result.suspects[0]}"
    )
