"""Each form of a labels file gives the right names, or an error with the place and the fix."""

import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from triton_letterbox.core.labels import read_labels

PETS = {0: "cat", 1: "guinea pig", 2: "dog"}
COCO = [{"supercategory": "pet", "id": number, "name": name} for number, name in PETS.items()]


@pytest.fixture
def read(tmp_path):
    def read(suffix, text):
        (path := tmp_path / f"labels{suffix}").write_bytes(text.encode())
        return read_labels(path)

    return read


FORMS = {
    "plain": (".names", "cat\nguinea pig\ndog\n\n"),
    "plain in a table": (".csv", "cat\nguinea pig\ndog\n"),
    "comments": (".txt", "# Pets\n#\n#-----\ncat\n## Small\nguinea pig  # cavy\ndog\n# End"),
    "colons": (".txt", "# Pets\n\n0: cat\n2: dog\n1: 'guinea pig'"),
    "bare colons": (".txt", "0:cat\n1:guinea pig\n2:dog"),
    "spaces": (".txt", "0 cat\n1  guinea pig\n2 dog"),
    "spaces, in any order": (".txt", "2 dog\n0 cat\n1 guinea pig"),
    "spaces under a header": (".txt", "id name\n0 cat\n1 guinea pig\n2 dog"),
    "dashes": (".txt", "0 - cat\n1 - guinea pig\n2 - dog"),
    "full stops": (".txt", "0. cat\n1. guinea pig\n2. dog"),
    "pandas with one column": (".csv", ",name\n0,cat\n1,guinea pig\n2,dog"),
    "pandas with a list": (".csv", ",0\n0,cat\n1,guinea pig\n2,dog"),
    "id and name": (".csv", "id,name\n2,dog\n0,cat\n\n1,guinea pig\n,\n"),
    "name and id": (".tsv", "Class Name\tClass ID\ncat\t0\nguinea pig\t1\ndog\t2"),
    "no header": (".csv", '0,cat\n1,"guinea pig"\n2,dog'),
    "no header, ids last": (".txt", "cat,0\nguinea pig,1\ndog,2"),
    "a table in a text file": (".txt", "id, name\n0, cat\n1, guinea pig\n2, dog"),
    "another language": (".csv", "Nummer;Klasse\n0;cat\n1;guinea pig\n2;dog"),
    "a title": (".csv", "sep=;\nPets;\n\nid;label\n0.0;cat\n1.0;guinea pig\n2.0;dog"),
    "a comment above a table": (".csv", "# Pets, 2021\n#id,name\n0,cat\n1,guinea pig\n2,dog"),
    "one column": (".csv", 'name\ncat\n"guinea pig"\ndog'),
    "one column in a text file": (".txt", "class_name\ncat\nguinea pig\ndog"),
    "colours": (".csv", "name,r,g,b\ncat,1,0,0\nguinea pig,0,9,9\ndog,7,7,7"),
    "pandas": (".csv", ",id,name\n0,2,dog\n1,0,cat\n2,1,guinea pig"),
    "Open Images": (".csv", "LabelName,DisplayName\n/m/01,cat\n/m/0a,guinea pig\n/m/0b,dog"),
    "JSON list": (".json", json.dumps([*PETS.values()], indent="\t")),
    "JSON map": (".json", json.dumps(PETS)),
    "JSON map to ids": (".json", '{"dog": 2, "cat": 0, "guinea pig": "1"}'),
    "JSON in a text file": (".txt", json.dumps(PETS, indent=1)),
    "JSON categories": (".json", json.dumps(COCO)),
    "COCO": (".json", json.dumps({"images": [{"file_name": "a"}], "categories": COCO[::-1]})),
    "id2label": (".json", json.dumps({"architectures": ["x"], "id2label": PETS, "label2id": {}})),
    "label2id": (".json", '{"label2id": {"cat": 0, "guinea pig": 1, "dog": 2}}'),
    "a Python dict": (".txt", repr(PETS)),
    "a Python list": (".txt", repr([*PETS.values()])),
    "data.yaml with a list": (".yaml", "train: a\nnc: 3\nnames: [cat, guinea pig,\n  dog]  # x"),
    "data.yaml with a map": (".yaml", "names:\n  0: cat\n  1: guinea pig\n  2: dog\nget: |\n  x"),
    "YAML list": (".yml", "---\n# Pets\n- cat\n- guinea pig\n- 'dog'"),
    "YAML list in a text file": (".txt", "- cat\n- guinea pig\n- dog"),
    "YAML map to ids": (".txt", "cat: 0\nguinea pig: 1\ndog: 2"),
    "YAML alias": (".yaml", "all: &all [cat, guinea pig, dog]\nloop: &a [*a]\nnames: *all"),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(read, form):
    suffix, text = FORMS[form]
    assert read(suffix, text) == PETS
    assert read(suffix.upper(), "\ufeff" + text.replace("\n", "\r\n")) == PETS


@pytest.mark.parametrize(
    "lines",
    [
        ["tench, Tinca tinca", "goldfish, Carassius auratus"],
        ["tench, Tinca tinca", "hen", "white shark, man-eater, Carcharodon carcharias"],
        ["n01440764 tench, Tinca tinca", "n01443537 goldfish"],
        ["tench, Tinca tinca"],
        ["C#", "F# major", "#1 seed", "Route #66"],
        ["", "cat", "", "", "dog"],
        ["[none]", "", "0", "sign: stop"],
        [*"0123456789!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~"],
        ["name", "id", "label"],
        ["id", "photo"],
        ["no", "on", "007", "null", "crane", "crane"],
        ["16:9", "4:3"],
        ["0 deg", "90 deg", "180 deg"],
        ["0 stars", "1 star", "2 stars", "3 stars"],
        ["1 euro", "2 euro"],
        ["1,000 yen", "5,000 yen"],
        ["Grade: 0", "Grade: 1"],
        ["Screw # 4", "Screw # 6"],
        ["0 - 9", "10 - 19"],
        ["0 to 9", "10 to 19"],
        ["1 - low", "2 - high"],
        ["limit: 30", "limit: 50"],
        ["<pad>", "<unk>", "</s>", "a"],
    ],
    ids=" | ".join,
)
def test_plain_lines_keep_their_meaning(read, lines):
    assert read(".txt", "\n".join(lines) + "\n") == {n: x for n, x in enumerate(lines) if x}


@pytest.mark.parametrize(
    ("suffix", "text", "names"),
    [
        (".yaml", "names: [no, on, 007, 1.50, null]", ["no", "on", "007", "1.50", "null"]),
        (".yaml", "names: {1: 0, 0: 1}", ["1", "0"]),
        (".json", '[7, 1.50, null, "x"]', ["7", "1.50", "", "x"]),
        (".json", '{"label2id": {"7": 0, "0": 1}}', ["7", "0"]),
        (".json", '{"id2label": {"1": "cat"}}', ["", "cat"]),
        (".json", '{"names": 0, "labels": 1}', ["names", "labels"]),
        (".csv", "id,name\n0,007\n1,5", ["007", "5"]),
        (".csv", 'id,name\n0,background\n1,cat\n3,"a, b"', ["background", "cat", "", "a, b"]),
        (".txt", "0  cat\n1  hen\n3  dog", ["cat", "hen", "", "dog"]),
        (".txt", "0,cat", ["cat"]),
        (".txt", "cafe\u0301\nguinea\u00a0pig", ["caf\u00e9", "guinea pig"]),
    ],
)
def test_names_stay_text_and_ids_are_taken_as_written(read, suffix, text, names):
    assert read(suffix, text) == {number: name for number, name in enumerate(names) if name}


@pytest.mark.parametrize(
    ("suffix", "text", "reason"),
    [
        (".txt", " \n# Pets", "blank line"),
        (".txt", "", "names no class"),
        (".json", '{"categories": [{"id": 1, "name": "person"}]}', "item 1: the ids start at 1"),
        (".csv", "id,name\n1,cat\n2,dog", "line 2: the ids start at 1 ('cat')"),
        (".txt", "1: cat\n2: dog", "add a class 0"),
        (".yaml", "names:\n  0: cat\n  0: dog", "line 3: class 0 is 'dog' here, and 'cat' at line"),
        (".json", '{"0": "cat", "0": "dog"}', "class 0 is 'dog' here"),
        (".yaml", "names: [cat]\nnames: [dog]", "line 2: 'names' is given twice"),
        (".yaml", "nc: 3\nnames: [cat, dog]", "line 1: nc is 3, but 2 classes"),
        (".yaml", "train: a\nval: b", "under a key 'names'"),
        (".yaml", "names: pets.txt", "under a key 'names'"),
        (".yaml", "- cat\n  - dog", "line 1: 'cat - dog' runs over several lines"),
        (".yaml", "- sign: stop\n- cat", "line 1: a name is expected"),
        (".yaml", "names:\n\t- cat", "line 2: '\\t- cat' is not valid YAML"),
        (".json", '["cat",\n]', "line 2: ']' is not valid JSON"),
        (".json", '// Pets\n["cat"]', "line 1: '// Pets' is not valid JSON"),
        (".json", "[" * 100_000, "recursion"),
        (".json", '{"0": 1, "1": 2}', "'id2label' or 'label2id'"),
        (".json", '{"0": ["n01440764", "tench"]}', "key '0': this is a list"),
        (".json", '{"-1": "void", "0": "cat"}', "'-1' must be a class's number"),
        (".csv", "/m/01,cat\n/m/0b,dog", "line 1: ['/m/01', 'cat'] has no one column of names"),
        (".csv", "name,id,trainId\ncat,0,5\ndog,1,0", "several columns that may be ids"),
        (".csv", "name,count\ncat,0\ndog,12", "the column 'count' may hold the ids"),
        (".csv", "0,hen\n1,tench, Tinca", "line 2: ['1', 'tench', 'Tinca'] has more than 2"),
        (".csv", "name\ncat\n\ndog", "line 3: a row with the name ''"),
        (".csv", "name,a,b\ncat,5,5\nTotal,5,5", "line 3: a row with the name 'Total'"),
        (".csv", "cat,hen,dog", "line 1: 'cat,hen,dog' may be several names"),
        (".txt", "cat\n#hen\ndog", "line 2: '#hen' may be a comment or a name"),
        (".txt", "0 background\n2 cat\n3 dog", "line 1: the numbers may be ids"),
        (".txt", "#2024 classes\ncat", "may be a comment or a name"),
        (".txt", "classes:\ncat\ndog", "'classes:' is a heading"),
        (".txt", "[labels]\ncat\ndog", "'[labels]' is a heading"),
        (".csv", "name,color\ncat,red\n#hen,blue", "line 3: a row with the name '#hen'"),
        (".csv", "value,name,color\n0,a,red\n2,b,blue", "the column 'value' may hold the ids"),
        (".csv", "name,color,valid\na,red,1\nb,blue,0", "the column 'valid' may hold the ids"),
        (".txt", "# Pets\n\ncat", "line 2: a blank line stands beside a comment"),
        (".txt", '"cat",\n"dog"', "is a name in quotes"),
        (".txt", "```\ncat\n```", "is a Markdown fence"),
        (".txt", "c\0a\0t\0", "save the file as UTF-8"),
        (".data", "classes = 80\nnames = coco.names", "is an assignment"),
        (".pbtxt", "item {\n  id: 1\n  name: 'cat'\n}", "is a TensorFlow label map"),
        (".xml", "<labels>\n<name>cat</name>\n</labels>", "is XML"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_malformed_or_ambiguous_is_named(read, suffix, text, reason):
    with pytest.raises(ValueError, match="cannot be read as labels") as error:
        read(suffix, text)
    assert reason in str(error.value)


def test_another_encoding_is_named(tmp_path):
    (tmp_path / "labels").write_text("café", "utf-16")
    with pytest.raises(ValueError, match="must be saved as UTF-8"):
        read_labels(tmp_path / "labels")


NAMES = st.text("ab 01#:-,'\"[{é", min_size=1, max_size=8).map(str.strip).filter(bool)


@given(names=st.lists(NAMES, min_size=1, max_size=5))
def test_any_names_come_back_from_json_and_yaml(read, names):
    expected = dict(enumerate(names))
    assert read(".json", json.dumps(names)) == expected
    assert read(".json", json.dumps({"id2label": expected})) == expected
    assert read(".yaml", yaml.safe_dump(names)) == expected
    assert read(".yaml", yaml.safe_dump({"nc": len(names), "names": expected})) == expected


@given(pieces=st.lists(st.sampled_from([*'01a,;\t#:-"[]{} \n\n\n', "id", "name", "names: "])))
def test_any_text_gives_names_or_a_value_error(read, pieces):
    for suffix in ".txt", ".csv", ".json", ".yaml":
        try:
            assert all(read(suffix, "".join(pieces)).values())
        except ValueError as error:
            assert "cannot be read as labels" in str(error)
