"""Local files, from their bytes to the problems that a task receives."""

import bz2
import csv
import datetime
import gzip
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest

from plumbing.data import load_problems
from plumbing.messages import UserError

FORMATS = ["jsonl", "json", "csv", "tsv", "parquet"]
CSV = 'question,answer,nums\n"Café, or “tea”?",007,"[1, 2]"\n"Two\nlines",NA,[3]\n'
ROWS = [
    {"question": "Café, or “tea”?", "answer": "007", "nums": [1, 2]},
    {"question": "Two\nlines", "answer": "NA", "nums": [3]},
]


@pytest.fixture
def load(tmp_path):
    def load(content, suffix="csv", task="mine.py"):
        path = tmp_path / f"data.{suffix}"
        if isinstance(content, list):
            write(path, content)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_problems(str(path), task).problems

    return load


def write(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=2))
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            delimiter = "\t" if path.suffix == ".tsv" else ","
            writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
            writer.writeheader()
            writer.writerows(rows)


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_format_gives_a_users_task_the_same_problems(load, suffix):
    columns = {
        "code": ["007", "12"],
        "share": ["1/2", "NA"],
        "hint": ["", " a\nb"],
        "weight": [0.5, None],
        "tags": [["a", "b"], []],
        "hard": [True, False],
        "limits": [{"n": 1}, {"n": 2}],
    }
    rows = [dict(zip(columns, values)) for values in zip(*columns.values())]
    saved = [row | {" Answer": n, "Max Steps ": n} for n, row in enumerate(rows)]
    expected = [row | {"answer": str(n), "max_steps": n} for n, row in enumerate(rows)]
    assert repr(load(saved, suffix)) == repr(expected)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    ("task", "row"),
    [
        ("countdown", {"nums": [1, 2, 3], "target": 6, "kind": "mine", "count": 3, "level": 2}),
        ("math", {"problem": "12", "answer": ["1/2", "0.5"], "level": 2}),
        ("wordle", {"word": "false"}),
        ("code", {"problem": "Echo.", "tests": {"inputs": ["1\n"], "outputs": ["1\n"]}}),
    ],
)
def test_every_format_gives_our_tasks_the_same_problems(load, suffix, task, row):
    assert load([row], suffix, task) == [row]


@pytest.mark.parametrize("suffix", FORMATS)
def test_line_breaks_inside_a_value_are_plain_in_every_format(load, suffix):
    assert load([{"q": "a\r\nb\rc", "n": 1}], suffix) == [{"q": "a\nb\nc", "n": 1}]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_usual_encodings_are_read(load, encoding):
    assert load(CSV.encode(encoding)) == ROWS
    assert load(json.dumps(ROWS, ensure_ascii=False).encode(encoding), "json") == ROWS


@pytest.mark.parametrize(("suffix", "text"), [("csv", CSV), ("jsonl", json.dumps(ROWS))])
@pytest.mark.parametrize(
    ("end", "packer"), [("gz", gzip), ("GZ", gzip), ("bz2", bz2), ("xz", lzma)]
)
def test_packed_text_is_read_and_named_as_the_file_in_it(load, tmp_path, suffix, text, end, packer):
    assert load(packer.compress(text.encode("utf-16")), f"{suffix}.{end}") == ROWS
    assert load_problems(str(tmp_path / f"data.{suffix}.{end}"), "mine.py").name == "data"


SEMICOLONS = 'question;answer;nums\nCafé, or “tea”?;007;[1, 2]\n"Two\nlines";NA;[3]\n'
SAVED_AS = {
    "crlf": CSV.replace("\n", "\r\n"),
    "semicolons": SEMICOLONS,
    "sep line": "sep=;\n" + SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "blank rows": "\n" + CSV.replace("nums\n", "nums\n\n,,\n") + "\n",
    "title": "My problems\n" + CSV,
    "padded title": "My problems,,\nSaved,today,\n,,\n" + CSV,
    "title with a comma": "Problems, March\n" + SEMICOLONS,
    "title of two cells": "My problems,March\n" + CSV,
    "title as wide": "My problems,March,Draft\n" + CSV,
    "comment": "# saved today, by me, at home\n" + CSV,
    "fenced": f"```csv\n{CSV}```\n",
    "spaces": 'Question, Answer , NUMS\n"Café, or “tea”?", 007, "[1, 2]"\n"Two\nlines", NA, [3]\n',
    "index column": ',question,answer,nums\n0,"Café, or “tea”?",007,[1 2]\n1,"Two\nlines",NA,[3]',
    "joined files": CSV + "\ufeff" + CSV,
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_csv_is_read_as_people_save_it(load, form):
    assert load(SAVED_AS[form]) == ROWS


def test_title_above_a_lone_column_is_skipped(load):
    assert load("My words\n\nWord\nHeart\n", task="wordle") == [{"word": "heart"}]


@pytest.mark.parametrize("name", ["question", "sentence", "Sentence", "Full text"])
@pytest.mark.parametrize("title", ["", "My sentences\n\n", "# saved today\n", "sep=,\n"])
@pytest.mark.parametrize("cells", [("Stop; go", "Up; down"), ("cats", "dogs")])
def test_lone_column_is_not_split_at_its_punctuation(load, name, title, cells):
    column = name.lower().replace(" ", "_")
    assert load(title + "\n".join([name, *cells])) == [{column: cell} for cell in cells]


@pytest.mark.parametrize("title", ["My rows,March\n", "rows\n"])
def test_title_is_skipped_above_names_that_we_do_not_know(load, title):
    assert load(title + "city,land,size\nRome,Italy,3\n") == [
        {"city": "Rome", "land": "Italy", "size": 3}
    ]


@pytest.mark.parametrize("cell", ["3.10", "1e5", "-0", "0.12345678901234567890"])
def test_number_that_would_not_print_back_as_its_cell_keeps_the_column_text(load, cell):
    assert load(f"q,x\na,{cell}\nb,3.9\n") == [{"q": "a", "x": cell}, {"q": "b", "x": "3.9"}]


def test_json_of_columns_is_a_table_and_a_jsonl_line_of_lists_is_a_row(load):
    text = '{"a": [1, 2], "b": [3, 4]}'
    assert load(text, "json") == [{"a": 1, "b": 3}, {"a": 2, "b": 4}]
    assert load(text, "jsonl") == [json.loads(text)]


@pytest.mark.parametrize("column, suffix", [("question", "json"), ("topic", "jsonl")])
def test_a_lone_row_that_holds_a_list_of_objects_is_one_row(load, column, suffix):
    row = {column: "Sort.", "cases": [{"in": 1}, {"in": 2}]}
    assert load(json.dumps(row), suffix) == [row]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_signs_in_the_last_row_of_a_long_file_are_read(load, encoding):
    text = "q,n\n" + "".join(f"{'x' * 300},{n}\n" for n in range(1_000)) + "3 × 4 ÷ 2,0\n"
    assert load(text.encode(encoding))[-1]["q"] == "3 × 4 ÷ 2"


def test_header_that_starts_like_a_picture_is_text(load):
    assert load("BMI,age\n20,30\n") == [{"bmi": 20, "age": 30}]


@pytest.mark.parametrize("cell", ["007", "NA", "NaN", "1,5", "[1, 2)", "['a' 'b']", "[2]"])
def test_one_cell_of_another_kind_keeps_the_column_text(load, cell):
    assert load(f'q,x\na,1\nb,"{cell}"\n') == [{"q": "a", "x": "1"}, {"q": "b", "x": cell}]


@pytest.mark.parametrize("suffix", ["json", "jsonl"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ROWS),
        "\r\n\r\n".join(map(json.dumps, ROWS)),
        "\n".join(json.dumps(row, indent=1) for row in ROWS),
        json.dumps({"version": 1, "data": ROWS}, indent=1),
        json.dumps({name: {"0": ROWS[0][name], "1": ROWS[1][name]} for name in ROWS[0]}, indent=1),
        json.dumps({name: {"1": ROWS[0][name], "5": ROWS[1][name]} for name in ROWS[0]}),
        json.dumps(dict(enumerate(ROWS))),
        json.dumps({"columns": list(ROWS[0]), "data": [list(row.values()) for row in ROWS]}),
        json.dumps({"data": ROWS}) + "\n",
    ],
    ids=["array", "lines", "indented", "wrapped", "pandas", "filtered", "index", "split", "line"],
)
def test_json_is_read_in_its_usual_shapes(load, text, suffix):
    assert load(text, suffix) == ROWS


def test_parquet_values_become_ones_that_json_can_hold(load):
    row = {"day": datetime.date(2024, 1, 2), "x": float("nan"), "__index_level_0__": 5}
    assert load([row], "parquet") == [{"day": "2024-01-02", "x": ""}]


REFUSED = {
    "unquoted comma": ("csv", "q,answer\nx,1\nAdd 1, 2,3\n", "line 3: the row has 3 cells"),
    "open quote": ("csv", 'q,answer\nx,1\n"y,2\nz,3\n', "line 3: .*double quote"),
    "same name": ("csv", "q,Answer,answer\nx,1,2\n", "line 1: two columns are named 'answer'"),
    "workbook": ("csv", b"PK\x03\x04\x14\x00\x00\x9d\xff", "Save it as UTF-8"),
    "cut short": ("jsonl", '{"q": 1}\n\n{"q": \n', "line 3: not valid JSON"),
    "two golds": ("jsonl", '{"answer": 1, "answer": 2}', "line 1: .*two values for 'answer'"),
    "not an object": ("json", '[{"q": 1}, 5]', "row 2: a row must be an object"),
    "two splits": ("json", '{"train": [{"q": 1}], "test": [{"q": 2}]}', r"\(train, test\)"),
    "deep": ("jsonl", '{}\n{"q": ' + "[" * 70 + "]" * 70 + "}", "row 2: .*at most 64 deep"),
    "very deep": ("json", "[" * 100_000, "at most 64 deep"),
    "deep cell": ("csv", "q,x\na," + "[" * 70 + "]" * 70, "row 1: .*at most 64 deep"),
    "short header": ("csv", "q,x\na,b,c\nd,e,f\n", "line 2: the row has 3 cells"),
    "sentences": ("csv", "Text\nHello, world\nYes, please\n", "line 2: the row has 2 cells"),
    "ragged columns": ("json", '{"q": [1, 2], "a": [1]}', "unequal lengths"),
    "deep struct": ("parquet", [{"q": json.loads('{"a":' * 70 + "1" + "}" * 70)}], "64 deep"),
    "not parquet": ("parquet", "q,answer\n", "not a whole Parquet file"),
    "not gzip": ("jsonl.gz", '{"q": 1}', "Not a gzipped file"),
    "cut gzip": ("csv.gz", gzip.compress(CSV.encode())[:-9], "ended before"),
    "not bz2": ("csv.bz2", CSV, "Invalid data"),
    "not xz": ("csv.xz", CSV, "not supported"),
    "other format": ("xlsx", "", "Save it as one of"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_broken_or_ambiguous_file_is_refused_with_the_place_and_cause(load, fault):
    suffix, content, message = REFUSED[fault]
    with pytest.raises(UserError, match=rf"data\.{suffix}.*{message}"):
        load(content, suffix)


@pytest.mark.parametrize("suffix", FORMATS)
def test_row_over_the_size_limit_is_refused(load, monkeypatch, suffix):
    monkeypatch.setattr("plumbing.data.values.MAX_ROW_SIZE", 1_000)
    with pytest.raises(UserError, match=r"(line|row) \d: a row may hold at most 1,000"):
        load([{"q": "short"}, {"q": "x" * 2_000}], suffix)


def test_csv_cell_may_be_longer_than_pythons_default_limit(load):
    rows = [{"q": "x" * 200_000, "answer": "1"}]
    assert load(rows) == rows


@pytest.mark.parametrize(
    ("separator", "answer", "warned"),
    [(";", "1,125", True), (",", '"1,125"', False), (",", "2-Jan", True), (";", "2-x", False)],
)
def test_an_answer_that_a_spreadsheet_may_have_altered_gets_a_warning(
    tmp_path, capsys, separator, answer, warned
):
    (tmp_path / "a.csv").write_text(f"Question{separator}Answer\nHow much?{separator}{answer}\n")
    (problem,) = load_problems(str(tmp_path / "a.csv"), "math").problems
    assert problem["answer"] == answer.strip('"')
    assert ("spreadsheet" in capsys.readouterr().out) == warned
