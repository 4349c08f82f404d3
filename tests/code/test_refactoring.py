import subprocess
import sys

import pytest

from dnnfl_fast import InputError, code
from dnnfl_fast.code import names

pytest.importorskip("tree_sitter_java")


def wrap_in_class(members):
    return f"class A {{ {members} }}"


@pytest.mark.parametrize(
    ("operator", "original", "expected"),
    [
        (
            "rename_local",
            "int f() { old++; int old = this.old; old: return old(old); }",
            "int f() { old++; int prior = this.old; old: return old(prior); }",
        ),
        (
            "rename_argument",
            "int f(int... next) { return next[0]; }",
            "int f(int... following) { return following[0]; }",
        ),
        (
            "rename_method",
            "private int next() { return 1; } int a = next(), next = this.next();",
            "private int following() { return 1; } int a = following(), next = this.following();",
        ),
        (
            "rename_api",
            "private void next() {} void f() { next(); }",
            "private void following() {} void f() { following(); }",
        ),
        ("add_local", "A() { super(); }", "A() { super(); int count = 0;  }"),
        (
            "add_argument",
            "private void f(int... a) { f(); f(a); }",
            "private void f(int count, int... a) { f(0); f(0, a); }",
        ),
        (
            "add_print",
            "void f() {\r\n\tg();\r\n}",
            'void f() {\r\n\tSystem.out.print("");\r\n\tg();\r\n}',
        ),
        ("enhance_for", "void f() { while (a) g(); }", "void f() { for (; a; ) g(); }"),
        (
            "enhance_for",
            "void f() { for (int i = 0; i < 9; i++) { g(); } }",
            "void f() { { int i = 0; while (i < 9) { g(); i++; } } }",
        ),
        ("enhance_if", "void f() { if (a < 1.0) g(); }", "void f() { if (1.0 > a) g(); }"),
        ("enhance_if", "void f() { if (a < b) g(); }", "void f() { if (!!(a < b)) g(); }"),
        (
            "enhance_if",
            "void f() { if (any()) g(); }",
            "void f() { if (any() ? true : false) g(); }",
        ),
        (
            "enhance_if",
            "void f() { if (a && b < c) g(); }",
            "void f() { if (!(!a || !(b < c))) g(); }",
        ),
        (
            "optimize_return",
            "long f() { return 1; }",
            "long f() { long result = 1; return result; }",
        ),
    ],
)
def test_operator_produces_the_expected_source(operator, original, expected):
    variants = {code.refactor(wrap_in_class(original), 1, seed, operator) for seed in range(30)}
    assert wrap_in_class(expected) in variants


@pytest.mark.parametrize(
    ("operator", "source"),
    [
        ("rename_local", "void f() { int a = 1; new B() { int g() { return a; } }; }"),
        ("rename_local", "void f() { int a = 1; switch (e) { case a: } }"),
        ("rename_local", "void f() { int a = 1; g(a.B::new); }"),
        ("rename_argument", "void f(@PathVariable String id) {}"),
        ("rename_argument", "record R(int a) { R(int a) { this.a = a; } }"),
        ("rename_method", "class A { A() {} public void f() {} static void g() {} }"),
        ("rename_method", "class A { private void f() {} private void f(int a) {} }"),
        ("rename_method", "class A extends B { private void f() {} }"),
        ("rename_method", "class A { @Inject private void f() {} }"),
        ("rename_method", "class A { private void f() { other.f(); } }"),
        ("rename_method", "private void f() {}"),
        ("rename_api", "class A { int f(String s) { return s.length(); } }"),
        ("add_argument", "class A { private void f() { run(this::f); } }"),
        ("add_print", "class A { int System; void f() {} }"),
        ("enhance_for", "void f() { for (int a : b) g(); }"),
        ("optimize_return", "void f() { g(() -> { return 1; }); return; }"),
        (None, "void f() { int a = 0; // \\u000a a++;\n }"),
        (None, "void f() { int a = 0; // \r a++;\n }"),
        (None, "interface I { void f(int a); }"),
        (None, ""),
    ],
)
def test_unsafe_refactoring_is_skipped(operator, source):
    assert code.refactor(source, operators=operator) == source


def test_standalone_renames_static_and_classless_methods_but_not_main():
    def rename_method(source):
        return code.refactor(source, 1, operators="rename_method", standalone=True)

    assert rename_method("int next() { return 1; }") == "int following() { return 1; }"
    unchanged_members = "static void main(String[] a) {} void run() {}"
    assert rename_method(
        wrap_in_class(f"static void next() {{}} {unchanged_members}")
    ) == wrap_in_class(f"static void following() {{}} {unchanged_members}")


def test_each_method_is_refactored_k_times_deterministically():
    source = wrap_in_class("int f(int a) { return a; } private void g() {}")
    steps = code.k_time([source], times=7).variants[0].steps
    assert sorted(step.method for step in steps) == ["f"] * 7 + ["g"] * 7
    assert code.refactor(source) == code.refactor(source) != code.refactor(source, seed=1)
    assert code.refactor(source, times=0) == source


def test_every_synonym_can_name_a_variable():
    keywords = """abstract assert boolean break byte case catch char class const continue default do
    double else enum extends false final finally float for goto if implements import instanceof int
    interface long native new null package private protected public return short static strictfp
    super switch synchronized this throw throws transient true try void volatile while yield"""
    assert names._SYNONYMS.keys().isdisjoint(keywords.split())


def test_deep_nesting_needs_no_recursion():
    source = "int f(int next) { return " + "next + " * 3000 + "1; }"
    assert code.refactor(source, 1, operators="rename_argument").count("following") == 3001


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("class A {\n  // é\n  int f() { return 1 }\n}", 3),
        ("class A {\n  void f() {}\n  void g() {\n    int = = 2;\n  }\n}", 4),
        ("class A {\n  void f() {\n    g();\n    if (a", 4),
        ("def f(): pass", 1),
    ],
)
def test_source_that_does_not_parse_is_refused_with_its_line(source, line):
    with pytest.raises(InputError, match=f"^line {line}: not valid Java"):
        code.refactor(source)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": b"class A {}"}, "as a str"),
        ({"source": "// \udc80"}, "not text"),
        ({"times": -1}, "times"),
        ({"seed": 0.5}, "seed"),
        ({"operators": ["rename"]}, "unknown refactoring 'rename'"),
        ({"operators": []}, "one or more"),
    ],
)
def test_invalid_argument_raises_with_its_name(arguments, message):
    with pytest.raises(InputError, match=message):
        code.refactor(**{"source": "class A {}", **arguments})


def test_refactoring_imports_no_torch_and_names_missing_packages():
    script = (
        "import sys; sys.modules['torch'] = sys.modules['tree_sitter'] = None\n"
        "import dnnfl_fast; dnnfl_fast.code.refactor('class A {}')"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stderr.endswith("refactoring needs: pip install tree-sitter tree-sitter-java\n")
