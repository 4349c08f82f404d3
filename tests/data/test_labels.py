import json
import shutil

import openpyxl
import pyarrow
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

import dnnfl_fast as dnnfl
from dnnfl_fast.data.labels import join_labels, join_metadata_labels, reject_devkit_ids
from dnnfl_fast.data.targets import LabelSpace, convert_cells
from dnnfl_fast.data.text import read_text
from tests import networks

CLASSES = ["cat", "dog", "eel"]
FILES = ["a 1.png", "b.JPG", "é.png", "0017.png"]
LABELS = dict(zip(FILES, ["cat", "sea lion", "cat", "dög"], strict=True))


@pytest.fixture(scope="module")
def flat_directory(image_directory, tmp_path_factory):
    """The images in one directory, and each one's class."""
    root = tmp_path_factory.mktemp("flat_directory")
    for file in image_directory.glob("*/*"):
        shutil.copy(file, root)
    return root, {file.name: file.parent.name for file in sorted(image_directory.glob("*/*"))}


def collect_spectrum(root, text, tmp_path, **options):
    (tmp_path / "t.csv").write_text(text)
    directory = dnnfl.ImageFolder(root, labels=tmp_path / "t.csv", **options)
    return dnnfl.collect(networks.build_resnet(), directory, exact=True)


@given(
    delimiter=st.sampled_from([",", ";", "\t", "|", ", "]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\r\n\r\n"]),
    header=st.sampled_from([[], ["file", "label"], ["Bild", "Tier"], [" ImageId ", "CLASS"]]),
    format_cell=st.sampled_from(
        [
            str,
            str.upper,
            lambda file: file.rpartition(".")[0].lstrip("0"),
            lambda file: f"C:\\data\\val\\{file}",
            lambda file: f'"{file}"',
            lambda file: f" {file} ",
        ]
    ),
    order=st.permutations(FILES),
    swapped=st.booleans(),
    extra=st.sampled_from([None, ["", ""], ["Our labels", ""]]),
)
def test_table_variants_equal_clean_table(
    tmp_path, delimiter, encoding, newline, header, format_cell, order, swapped, extra
):
    rows = [extra, header, *([format_cell(file), LABELS[file]] for file in order)]
    lines = [delimiter.join(row[:: -1 if swapped else 1]) for row in rows if row]
    (tmp_path / "t.csv").write_bytes(newline.join(lines).encode(encoding))
    table = join_labels(tmp_path / "t.csv", FILES)
    assert (table.labels, table.orphans) == (LABELS, [])


@pytest.mark.parametrize(
    "format_cell",
    [
        lambda name, row: name,
        lambda name, row: name.upper() if row % 2 else f" {name.title()}",
        lambda name, row: CLASSES.index(name),
        lambda name, row: f"{CLASSES.index(name)}.0",
    ],
)
def test_flat_directory_with_table_equals_class_directories(
    image_directory, flat_directory, tmp_path, format_cell
):
    root, labels = flat_directory
    rows = [
        f"{row},{file},{format_cell(name, row)}" for row, (file, name) in enumerate(labels.items())
    ]
    actual = collect_spectrum(root, "\n".join([",file,label", *reversed(rows)]), tmp_path)
    networks.assert_spectra_equal(
        actual, dnnfl.collect(networks.build_resnet(), image_directory, exact=True)
    )


def test_rows_without_files_and_files_without_rows_are_reported(flat_directory, tmp_path):
    root, labels = flat_directory
    rows = [f"{file},{name}" for file, name in labels.items() if file != "07.png"]
    (tmp_path / "t.csv").write_text("\n".join(["gone.png,cat", *rows]))
    directory = dnnfl.ImageFolder(root, labels=tmp_path / "t.csv")
    result = dnnfl.localize(networks.build_resnet(), directory, method="ochiai")
    assert result.passed + result.failed == 60
    assert result.notes["rows without files"] == "1 (gone.png)"
    assert result.notes["files without rows"] == "1 (07.png), left out"


def test_kaggle_boxes_map_to_their_synset(flat_directory, tmp_path):
    text = (
        "ImageId,PredictionString\n00,n02102040 1 2 30 40 n02102040 5 6 7 8 \n01,n01440764 1 2 3 4"
    )
    (tmp_path / "t.csv").write_text(text)
    observed_labels = []

    def record_labels(inputs, outputs, labels):
        observed_labels.extend(labels.tolist())
        return torch.zeros(len(inputs), dtype=torch.bool)

    directory = dnnfl.ImageFolder(flat_directory[0], labels=tmp_path / "t.csv")
    dnnfl.collect(networks.build_resnet(classes=1000), directory, oracle=record_labels)
    assert observed_labels == [217, 0]


@pytest.mark.parametrize("text", ["label,id\n1,0\n0,1\n2,2", ",id,label\n0,2,2\n1,0,1\n2,1,0"])
def test_header_identifies_numeric_file_column(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    labels = join_labels(tmp_path / "t.csv", ["0.png", "1.png", "2.png"]).labels
    assert labels == {"0.png": "1", "1.png": "0", "2.png": "2"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("00.png,cat\n00.png,dog", r"two labels: 'cat' \(line 1\), 'dog' \(line 2\)"),
        ("file,first,second\n00.png,cat,dog", r"\(first, second\): choose with --label-column"),
        ("file,label\nother.png,cat", "names a file in the directory"),
        ("490\n361\n171", "devkit"),
        ("", "is empty"),
        ("00.png\n01.png", "needs a column of file names"),
        ("00.png,cat\n" * 99 + "01.png,d\0g", "not text"),
        ("00.png,cat\n01.png,dog", "2 class names for a model with 3"),
        ("00.png,cat\n01.png,Dog\n02.png,eel", "letter case"),
        ("00.png,-2\n01.png,-1\n02.png,0", "another as numbers"),
        ("00.png,1\n01.png,3", "'3' is 3"),
        ("0,1\n1,2\n2,0", "could both name the files"),
        ("file label\n00.png big cat\n01.png dog", "line 2: more cells than the header"),
        ("PK\3\4\0\0", "not text"),
    ],
)
def test_ambiguous_table_error_names_cause(flat_directory, tmp_path, text, cause):
    with pytest.raises(dnnfl.InputError, match=cause):
        collect_spectrum(flat_directory[0], text, tmp_path)


def test_options_resolve_ambiguous_table(flat_directory, tmp_path):
    text = "file,first,second\n00.png,nothing,Dog"
    spectrum = collect_spectrum(
        flat_directory[0], text, tmp_path, label_column="Second", classes=CLASSES
    )
    assert spectrum.passed + spectrum.failed == 1


def test_semicolon_delimited_labels_may_contain_commas(tmp_path):
    (tmp_path / "t.csv").write_text("a.png;tench, Tinca\nb.png;gold, fish")
    labels = join_labels(tmp_path / "t.csv", ["a.png", "b.png"]).labels
    assert labels == {"a.png": "tench, Tinca", "b.png": "gold, fish"}


def test_rows_of_other_splits_are_orphans(tmp_path):
    (tmp_path / "t.csv").write_text("train/1.png,cat\ntrain/2.png,cat\nval/1.png,dog")
    table = join_labels(tmp_path / "t.csv", ["1.png", "2.png"], directory_name="val")
    assert (table.labels, table.orphans) == ({"1.png": "dog"}, ["train/1.png", "train/2.png"])


def test_unusable_labels_do_not_drop_files(flat_directory, tmp_path):
    (tmp_path / "t.csv").write_text("00.png,cat\n01.png,dog")
    directory = dnnfl.ImageFolder(flat_directory[0], labels=tmp_path / "t.csv")
    assert (
        len(dnnfl.explain(networks.build_resnet(), directory, relations="rotate", steps=1).pairs)
        == 61
    )


def test_name_matching_two_files_is_rejected(tmp_path):
    (tmp_path / "t.csv").write_text("a.png,cat\nx,dog")
    with pytest.raises(dnnfl.InputError, match=r"line 2: 'x' could be x.jpg or x.png"):
        join_labels(tmp_path / "t.csv", ["a.png", "x.jpg", "x.png"])


def test_devkit_ids_are_rejected_and_class_indices_accepted():
    first, second = "ILSVRC2012_val_00000001.JPEG", "ILSVRC2012_val_00000002.JPEG"
    reject_devkit_ids({first: "65", second: "970"}, "t.csv")
    for labels in ({first: "490", second: "361"}, {second: "361"}):
        with pytest.raises(dnnfl.InputError, match="devkit ids"):
            reject_devkit_ids(labels, "t.csv")


@pytest.mark.parametrize(
    "names",
    ["猫 狗 鸟", "ねこ いぬ とり", "кот пёс ёж", "개 새 소", "قط كلب طير", "é ñ ü", "🐈 🐕 x"],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("row_count", [3, 300])
def test_class_names_in_any_script_are_decoded(tmp_path, names, encoding, row_count):
    expected = {f"img{index}.png": names.split()[index % 3] for index in range(row_count)}
    text = "".join(f"{file},{label}\n" for file, label in expected.items())
    (tmp_path / "t.csv").write_text("file,label\n" + text, encoding)
    assert join_labels(tmp_path / "t.csv", list(expected)).labels == expected


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_first_non_ascii_character_may_be_at_end_of_large_table(tmp_path, encoding):
    (tmp_path / "t.csv").write_text("a.png,cat\n" * 25_000 + "b.png,dög\n", encoding)
    assert join_labels(tmp_path / "t.csv", ["a.png", "b.png"]).labels["b.png"] == "dög"


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("gbk", "猫 狗 鸟"),
        ("gbk", "飞机 汽车 卡车"),
        ("shift_jis", "猫 犬 鳥"),
        ("cp949", "고양이 개 새"),
        ("cp1251", "кошка собака ёж"),
        ("cp1250", "żaba łoś kot"),
    ],
)
def test_legacy_code_page_never_reorders_classes(flat_directory, tmp_path, encoding, names):
    root, classes = flat_directory
    path, names = tmp_path / "t.csv", dict(zip(CLASSES, names.split(), strict=True))
    text = "file,label\n" + "".join(f"{file},{names[name]}\n" for file, name in classes.items())
    path.write_text(text, encoding)
    with pytest.raises(dnnfl.InputError, match="save it in UTF-8"):
        dnnfl.collect(networks.build_resnet(), dnnfl.ImageFolder(root, labels=path))
    assert collect_spectrum(root, text, tmp_path).passed


def test_code_page_is_accepted_if_ascii_prefixes_decide_the_order(flat_directory, tmp_path):
    root, classes = flat_directory
    path, names = tmp_path / "legacy.csv", {"cat": "Bär", "dog": "Kühe", "eel": "Öl"}
    text = "".join(f"{file},{names[name]}\n" for file, name in classes.items())
    path.write_text(text, "cp1252")
    actual = dnnfl.collect(
        networks.build_resnet(), dnnfl.ImageFolder(root, labels=path), exact=True
    )
    assert actual.passed == collect_spectrum(root, text, tmp_path).passed


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("gbk", "这部电影非常好看。演员的表演也很出色。"),
        ("big5", "這部電影非常好看。演員的表演也很出色。"),
        ("shift_jis", "この映画はとても面白くて、俳優の演技も素晴らしい。"),
        ("cp949", "이 영화는 정말 재미있고 배우들의 연기도 훌륭하다."),
        ("cp1252", "Ce film est très réussi, et les acteurs sont à la hauteur."),
    ],
)
def test_prose_in_a_code_page_is_decoded(tmp_path, encoding, text):
    (tmp_path / "t.txt").write_text(text, encoding)
    assert read_text(tmp_path / "t.txt") == text


def write_table(path, records):
    rows = [list(records[0]), *(list(record.values()) for record in records)]
    if path.suffix == ".xlsx":
        workbook = openpyxl.Workbook()
        workbook.active.append(["Notes", "on another sheet"])
        sheet = workbook.create_sheet("labels")
        for row in [["Title"], [], *rows]:
            sheet.append(row)
        workbook.save(path)
    elif path.suffix == ".parquet":
        records = [record | {"image": {"bytes": b"\xff"}} for record in records]
        parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    else:
        path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))


@pytest.mark.parametrize("suffix", [".xlsx", ".jsonl", ".parquet"])
@pytest.mark.parametrize("labels", [["猫", "sea lion, eared", None], [0, 10, None]])
def test_table_formats_give_same_labels(tmp_path, suffix, labels):
    path, ids = tmp_path / f"t{suffix}", [17, 18, 19]
    write_table(path, [{"id": i, "label": label} for i, label in zip(ids, labels, strict=True)])
    table = join_labels(path, ["0017.png", "0018.png", "0019.png"])
    assert table.labels == {"0017.png": str(labels[0]), "0018.png": str(labels[1])}


@pytest.mark.parametrize("suffix", [".xlsx", ".jsonl", ".parquet"])
def test_corrupt_table_error_names_file(tmp_path, suffix):
    (tmp_path / f"t{suffix}").write_text("a.png,cat")
    with pytest.raises(dnnfl.InputError, match=f"t{suffix}"):
        join_labels(tmp_path / f"t{suffix}", ["a.png"])


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_list_of_labels_is_rejected_for_classification(tmp_path, suffix):
    write_table(tmp_path / f"t{suffix}", [{"file_name": "a.png", "labels": [0, 2]}])
    cells = [*join_labels(tmp_path / f"t{suffix}", ["a.png"]).cells.values()]
    with pytest.raises(dnnfl.InputError, match=r"expected one class name.*--task multilabel"):
        convert_cells(cells, (), LabelSpace(3))


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_metadata_file_labels_its_directory(image_directory, flat_directory, tmp_path, suffix):
    root = shutil.copytree(flat_directory[0], tmp_path / "images")
    records = [{"file_name": file, "label": name} for file, name in flat_directory[1].items()]
    write_table(root / f"metadata{suffix}", records)
    actual, expected = (
        dnnfl.collect(networks.build_resnet(), data, exact=True) for data in (root, image_directory)
    )
    networks.assert_spectra_equal(actual, expected)


def test_metadata_captions_are_not_labels(tmp_path):
    write_table(tmp_path / "metadata.csv", [{"file_name": "a.png", "text": "a cat"}])
    assert join_metadata_labels(tmp_path, ["a.png"]) is None
    assert join_metadata_labels(tmp_path, ["a.png"], "text").labels == {"a.png": "a cat"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('file,label\na.png,"cat\nb.png,dog\n', "line 2: unclosed quote"),
        ('file,label\na.png,cat\nb.png,"dog', "line 3: unclosed quote"),
        ('file,label\na.png,"cat\nb.png,"dog"\n', "line 2: unclosed quote"),
        ('file,label\na.png,"cat\nb.png,dog"\n', "line 2: .* unclosed quote"),
        ('file,label,note\na.png,cat,"5 cm\nb.png,dog,\n', "line 2: unclosed quote"),
        ("file,label,true_label\na.png,0,1\nb.png,1,1", r"\(label, true_label\)"),
        ("file,label,reviewed\na.png,cat,dog\nb.png,dog,dog", r"\(label, reviewed\)"),
        ("file,label,split\na.png,,val\nb.png,,val", "no label for any file"),
    ],
)
def test_malformed_table_error_names_cause(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(dnnfl.InputError, match=message):
        join_labels(tmp_path / "t.csv", ["a.png", "b.png"])


@pytest.mark.parametrize(
    "text",
    [
        'file,label,note\na.png,cat,"two\nlines"\n"b.png" ,dog,',
        "file,label,predicted_label,label_source\na.png,cat,dog,x\nb.png,dog,dog,y",
        "file,label,class\na.png,cat,cat\nb.png,dog,dog",
        "a.png cat\nb.png dog",
    ],
)
def test_unambiguous_table_is_accepted(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    labels = join_labels(tmp_path / "t.csv", ["a.png", "b.png"]).labels
    assert labels == {"a.png": "cat", "b.png": "dog"}


def test_rare_spelling_does_not_change_other_labels():
    space = LabelSpace(2, "embedding")
    labels, class_map = convert_cells(["Zoé", "Zoe\u0301", "Zoé", "ant"], (), space)
    assert [class_map.names[label] for label in labels.tolist()] == ["Zoé", "Zoé", "Zoé", "ant"]


@pytest.mark.parametrize(("label", "expected"), [("1", ["1"]), ("EU", ["EU", "NA"])])
def test_na_is_missing_only_among_numeric_labels(tmp_path, label, expected):
    (tmp_path / "t.csv").write_text(f"a.png,{label}\nb.png,NA")
    assert list(join_labels(tmp_path / "t.csv", ["a.png", "b.png"]).labels.values()) == expected
