import pytest

import dnnfl_fast as dnnfl
from dnnfl_fast.data.annotations import TableAnnotations
from dnnfl_fast.data.labels import join_labels
from dnnfl_fast.data.targets import LabelSpace

FILES = ["a.png", "b.png"]
MULTILABEL = LabelSpace(3, "multilabel", ["cat", "dog", "sea lion"])


def read_labels(path, text, column, space):
    path.write_text(text)
    values = TableAnnotations(join_labels(path, FILES, column), FILES).map_labels(space).values
    return [values.get(file) for file in FILES]


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("file,labels\na.png,cat|sea lion\nb.png,", None),
        ('file,labels\na.png,"Cat, sea lion"\nb.png,', None),
        ("file,labels\na.png,0 2\nb.png,", None),
        ('file,labels\na.png,"2,0"\nb.png,', None),
        ('file,labels\na.png,"[0, 2]"\nb.png,[]', None),
        ('file,labels\na.png,"[1, 0, 1]"\nb.png,"[0, 0, 0]"', None),
        ("file,dog,sea lion,cat\na.png,0,1,1\nb.png,0,0,0", "*"),
        ("file,cat,dog,sea lion,age\na.png,1,0,1,9\nb.png,0,0,0,9", "sea lion,cat,dog"),
    ],
)
def test_multilabel_formats_give_multi_hot_rows(tmp_path, text, column):
    assert read_labels(tmp_path / "t.csv", text, column, MULTILABEL) == [[1, 0, 1], [0, 0, 0]]


@pytest.mark.parametrize(
    ("text", "column", "space", "expected"),
    [
        ("file,age\na.png,-2.5\nb.png,NA", None, LabelSpace(1, "regression"), [-2.5, None]),
        ("file,x,y\na.png,1,2\nb.png,3,4", "y,x", LabelSpace(2, "regression"), [[2, 1], [4, 3]]),
        ("file,x,y\na.png,0,1\nb.png,1,0", "*", LabelSpace(2), [1, 0]),
        ("file,label\na.png,Zoe\nb.png,Ann", None, LabelSpace(64, "embedding"), [1, 0]),
    ],
)
def test_task_determines_meaning_of_cells(tmp_path, text, column, space, expected):
    assert read_labels(tmp_path / "t.csv", text, column, space) == expected


@pytest.mark.parametrize(
    ("text", "column", "space", "cause"),
    [
        ("file,label\na.png,cat", None, LabelSpace(1, "regression"), "requires numbers"),
        ("file,x,y\na.png,1,cat", "*", LabelSpace(2, "regression"), "must hold numbers"),
        ("file,x,y\na.png,1,0", "*", MULTILABEL, "requires 3 label columns"),
        ("file,label\na.png,cat|eel", None, MULTILABEL, "'eel' is not in"),
    ],
)
def test_invalid_cells_error_names_cause(tmp_path, text, column, space, cause):
    with pytest.raises(dnnfl.InputError, match=cause):
        read_labels(tmp_path / "t.csv", text, column, space)
