import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import class_folders, labels_of, picture, repeatable

from robustvit import RobustvitError
from robustvit.data.labels.label_file import read_labels
from robustvit.data.source import DataSource

NAMES = ["images/a1.png", "images/b 2.png", "images/c3.png"]


@pytest.mark.parametrize(
    "text",
    [
        "file,label\na1.png,0\nb 2.png,7\nc3.png,2\n",
        "\ufeffLabel;File\r\n0;A1.PNG\r\n\r\n7.0;b 2\r\n;\r\n2;images\\c3.png\r\n",
        "My labels, 2024\n\nid\tname\tclass\n1\ta1.png\t0\n2\tb 2.png\t7\n3\tc3.png\t2\n",
        'sep=,\n"a1.png", "0"\n"b 2.png", "7"\n"/home/me/images/c3.png", "2"\n',
        'a1.png 0\n"b 2.png"   7\nc3.png 2\n',
        "ImageId,PredictionString\na1,0 1 2 3 4\nb 2,7 1 2 3 4 7 5 6 7 8\nc3,2 1 2 3 4\n",
        "Bild,Klasse\na1.png,0\nb 2.png,7\nc3.png,2\na1.png,0\n",
    ],
)
def test_label_files_give_the_same_labels_however_they_were_saved(tmp_path, text):
    (tmp_path / "l.csv").write_text(text, newline="")
    found = read_labels(tmp_path / "l.csv", NAMES)
    assert (found.labels, found.notes) == (dict(zip(NAMES, "072", strict=True)), ())


@repeatable(40)
@given(
    labels=st.lists(
        st.text('abé ,;"|\t', min_size=1).map(str.strip).filter(bool), min_size=3, max_size=3
    ),
    delimiter=st.sampled_from(",;\t"),
    order=st.permutations(range(3)),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path, labels, delimiter, order):
    with (tmp_path / "l.csv").open("w", newline="") as stream:
        rows = [("image", "label", "score"), *zip(NAMES, labels, "123", strict=True)]
        csv.writer(stream, delimiter=delimiter).writerows([row[at] for at in order] for row in rows)
    assert read_labels(tmp_path / "l.csv", NAMES).labels == dict(zip(NAMES, labels, strict=True))


@repeatable(150)
@given(
    labels=st.lists(st.integers(0, 999), min_size=4, max_size=4),
    order=st.permutations(range(4)),
    delimiter=st.sampled_from(",;\t "),
    name=st.sampled_from(["{}.jpg", "{}.JPG", "val\\{}.jpg", "C:/data/val/{}.jpg", "{}"]),
    number=st.sampled_from(["{}", "{}.0", "{}.00", '"{}"']),
    above=st.sampled_from(["", "\ufeff", "file~label\n", "\ufeffLabels~\n~\nImage~Class\n"]),
    ending=st.sampled_from(["\n", "\r\n", "\r", "~\r\n", "\r\n~\r\n"]),
)
def test_no_way_of_saving_a_table_changes_a_label(
    tmp_path, labels, order, delimiter, name, number, above, ending
):
    rows = (f"{name.format(f'img_{at}')}~{number.format(labels[at])}{ending}" for at in order)
    (tmp_path / "l.csv").write_text((above + "".join(rows)).replace("~", delimiter), newline="")
    found = read_labels(tmp_path / "l.csv", [f"val/img_{at}.jpg" for at in range(4)])
    assert found.labels == {f"val/img_{at}.jpg": str(labels[at]) for at in range(4)}
    assert not found.notes


def test_names_that_a_spreadsheet_took_for_numbers_still_find_their_images(tmp_path):
    (tmp_path / "l.csv").write_text("id,label\n7,cat\n120,dog\n")
    found = read_labels(tmp_path / "l.csv", ["0007.png", "0120.png"])
    assert found.labels == {"0007.png": "cat", "0120.png": "dog"}


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_table_in_another_encoding_is_refused_not_misread(tmp_path, encoding):
    (tmp_path / "l.csv").write_text("file,label\na1.png,café\n", encoding)
    with pytest.raises(RobustvitError, match="save it as UTF-8"):
        read_labels(tmp_path / "l.csv", NAMES)


def test_imagenets_flat_validation_folder_as_kaggle_and_caffe_label_it(tmp_path):
    top = tmp_path / "kaggle"
    val = top / "ILSVRC/Data/CLS-LOC/val"
    class_folders(val.parent / "train", "n01440764", "n01443537")
    picture(val.parent / "test/ILSVRC2012_test_00000001.JPEG", format="JPEG")
    for number in (1, 2):
        picture(val / f"ILSVRC2012_val_0000000{number}.JPEG", format="JPEG")
    (top / "LOC_train_solution.csv").write_text("ImageId,PredictionString\n")
    (top / "LOC_val_solution.csv").write_text(
        "ImageId,PredictionString\n"
        "ILSVRC2012_val_00000002,n09193705 45 49 499 162 n09193705 2 6 4 3 \n"
        "ILSVRC2012_val_00000001,n01751748 111 108 441 193 \n"
    )
    caffe = tmp_path / "val.txt"
    caffe.write_text("ILSVRC2012_val_00000001.JPEG 65\nILSVRC2012_val_00000002.JPEG 970\n")
    for source in (
        *map(DataSource, (top, val.parent, val)),
        DataSource(val, top / "LOC_val_solution.csv"),
        DataSource(val, caffe, label_base=0),
    ):
        assert list(labels_of(source).values()) == [65, 970]  # the published first two labels


def test_a_column_of_truth_beats_one_of_guesses_and_vague_columns_must_agree(tmp_path):
    def read(text):
        (tmp_path / "l.csv").write_text(text)
        return list(read_labels(tmp_path / "l.csv", NAMES).labels.values())

    assert read("file,class,true_class\na1,1,2\nc3,1,3") == ["2", "3"]
    assert read("file,class_id,class_name\na1,1,cat\nc3,2,dog") == ["cat", "dog"]
    with pytest.raises(RobustvitError, match=r"class, target disagree.*--label-column"):
        read("file,class,target\na1,1,2\nc3,1,3")
    with pytest.raises(RobustvitError, match="never closed"):
        read('file,label\na1,"cat\nc3,dog\n')


def test_a_row_counter_is_not_taken_for_numbered_images(tmp_path):
    names = [f"{number}.png" for number in range(5)]
    rows = "0,4,e\n1,3,d\n2,9,z\n3,1,b\n4,0,a\n"
    for header in ("index,id,label\n", ",id,label\n"):
        (tmp_path / "l.csv").write_text(header + rows)
        found = read_labels(tmp_path / "l.csv", names).labels
        assert found == {"4.png": "e", "3.png": "d", "1.png": "b", "0.png": "a"}
    (tmp_path / "l.csv").write_text("nr,bild,label\n" + rows)
    with pytest.raises(RobustvitError, match="two columns could name"):
        read_labels(tmp_path / "l.csv", names)


def test_a_column_of_splits_divides_the_images(tmp_path):
    for name in "abc":
        picture(tmp_path / f"d/{name}.png")
    (tmp_path / "d/labels.csv").write_text("file,label,split\na,0,train\nb,1,Test\nc,1,train")
    source = DataSource(tmp_path / "d")
    assert [list(source.open(s).names) for s in (None, "train")] == [["b.png"], ["a.png", "c.png"]]
    assert len(source.open("all")) == 3


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a1.png,0\na1.png,1\n", "line 2: a1.png was already labelled 0"),
        ("f,label\na1.png,\n", "line 2: a1.png has no label"),
        ("f,x,y\na1.png,1,2\n", "--label-column"),
        ("f,label\na1.png,tench, Tinca\n", "more cells than the header"),
        ("z.png,1\n", "no row has both"),
    ],
)
def test_an_ambiguous_label_file_names_the_cause(tmp_path, text, cause):
    (tmp_path / "l.csv").write_text(text)
    with pytest.raises(RobustvitError, match=cause):
        read_labels(tmp_path / "l.csv", NAMES)


def test_rows_and_images_that_are_left_out_are_named(tmp_path):
    (tmp_path / "l.csv").write_text("file,label\ngone.png,1\na1.png,0\nc3.png,2\n")
    first, second = read_labels(tmp_path / "l.csv", NAMES).notes
    assert "gone.png" in first and "b 2.png" in second
