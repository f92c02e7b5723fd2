"""Local files, from their bytes to the problems that a task receives."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import re
import tracemalloc
import zipfile

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from plumbing.data import load_problems
from plumbing.messages import UserError

TOO_LARGE = "(a row may hold at most|field larger than field limit)"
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
        path.write_text(json.dumps(rows, indent=2, ensure_ascii=False), "utf-8")
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(json.dumps(row, ensure_ascii=False) for row in rows), "utf-8")
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            delimiter = "\t" if path.suffix == ".tsv" else ","
            writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
            writer.writeheader()
            writer.writerows(rows)


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def packed(content, suffix, end):
    if end == "zip":
        return zipped({f"rows.{suffix}": content})
    if end == "zst":
        return pyarrow.compress(content, "zstd", asbytes=True)
    return {"gz": gzip, "bz2": bz2, "xz": lzma}[end.lower()].compress(content)


SENTENCES = {
    "cp1252": "Zoë pays £5 at the café. What’s ½ of that, and what is 3 × 4?",
    "cp1250": "Kolik je čtyři krát šest? Řekněte výsledek přesně.",
    "cp1251": "Сколько будет два плюс три? Запишите ответ числом.",
    "cp1253": "Πόσο κάνει δύο και τρία; Γράψε την απάντηση.",
    "gbk": "小明有3个苹果，又买了4个，一共有几个？",
    "big5": "小明有3個蘋果，又買了4個，一共有幾個？",
    "cp932": "りんごが3個あります。全部で何個ですか。",
    "cp949": "사과가 3개 있습니다. 모두 몇 개입니까?",
}
AWKWARD = ["007", "3.10", "1e5", "NA", "true", "[1, 2]", "question", "answer", "target", "a b"]
TEXTS = st.sampled_from(AWKWARD) | st.text(" ,;|\t\n\"'\\#$ab1", max_size=8).map("x{}x".format)
CELLS = {"note": TEXTS, "answer": TEXTS, "n": st.integers(-99, 99), "tags": st.lists(TEXTS)}


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.lists(st.fixed_dictionaries(CELLS), max_size=6),
    suffix=st.sampled_from(FORMATS),
    page=st.sampled_from(list(SENTENCES)),
    unicode=st.sampled_from([None, None, None, "utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    end=st.sampled_from([None, "gz", "bz2", "xz", "zst", "zip"]),
)
def test_a_table_loads_the_same_in_every_format_encoding_and_compression(
    load, tmp_path, rows, suffix, page, unicode, newline, end
):
    first = {"note": SENTENCES[page], "answer": "1", "n": 0, "tags": ["a"]}
    rows = [{name: row[name] for name in first} for row in [first, *rows]]
    rows = [row | {"place": n} for n, row in enumerate(rows)]
    path = tmp_path / f"clean.{suffix}"
    write(path, rows)
    content = path.read_bytes()
    if suffix != "parquet":
        content = path.read_text("utf-8").replace("\n", newline).encode(unicode or page)
    if end:
        content, suffix = packed(content, suffix, end), f"{suffix}.{end}"
    assert load(content, suffix) == rows


@pytest.mark.parametrize("page", SENTENCES)
def test_a_code_page_is_found_among_english_rows_and_named(load, capsys, page):
    text = "q,n\n" + "What is the sum of two and three?,5\n" * 50 + f'"{SENTENCES[page]}",7\n'
    assert load(text.encode(page))[-1]["q"] == SENTENCES[page]
    assert SENTENCES[page] in capsys.readouterr().out


WESTERN = ["x² + 1", "3 × 4 ÷ 2", "£5 and £7", "niño", "€5", "“½” of 8", "7 – 3", "3²×2²"]
WESTERN += ["What is 3 × 6?", "What is 6 ÷ 3?", "¿Cuánto es 2 más 3?", "José has 3 apples."]


@pytest.mark.parametrize("count", [1, 200])
@pytest.mark.parametrize("text", WESTERN)
def test_a_few_signs_that_fit_many_code_pages_are_windows_1252(load, text, count):
    rows = [{"q": f"{n}. {text}", "n": n} for n in range(count)]
    content = "q,n\r\n" + "".join(f"{row['q']},{row['n']}\r\n" for row in rows)
    assert load(content.encode("cp1252")) == rows


@pytest.mark.parametrize("text", ["整数", "問題", "計算", "面積", "3個", "整数個数値段"])
def test_a_few_kanji_are_read_rightly_or_refused(load, text):
    try:
        assert load(f"q,n\n{text},7\n".encode("cp932")) == [{"q": text, "n": 7}]
    except UserError as error:
        assert "Save it as UTF-8" in str(error)


@pytest.mark.parametrize("text", ["解け", "横浜表ケソエグ", "円の面積を求めよ"])
def test_a_short_shift_jis_file_is_japanese(load, text):
    assert load(f"problem,n\r\n{text},7\r\n".encode("cp932")) == [{"problem": text, "n": 7}]


def test_a_sign_may_span_the_end_of_the_sample(load, monkeypatch):
    for size in range(20, 50):
        monkeypatch.setattr("plumbing.data.files.SAMPLE_BYTES", size)
        assert load(CSV.replace("\n", "\r\n")) == ROWS


@pytest.mark.parametrize("text", ["6 × 7\n8 ÷ 2", "café", SENTENCES["cp1251"]])
def test_utf_8_with_a_stray_byte_is_refused(load, text):
    with pytest.raises(UserError, match="Save it as UTF-8"):
        load(f"q\n{text}\n".encode() + b"30\xb0\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
def test_a_file_longer_than_the_sample_keeps_its_encoding(load, encoding):
    text = "q,n\n" + "".join(f"上面{'是' * (n % 7)},{n}\n" for n in range(15_000))
    assert load(text.encode(encoding))[-1] == {"q": "上面是是是是是", "n": 14_999}


def test_a_zero_byte_does_not_make_a_file_utf_16(load):
    assert load("q,n\nRome\0,1\n") == [{"q": "Rome\0", "n": 1}]


@pytest.mark.parametrize("name", ["term", "Term", "word"])
@pytest.mark.parametrize("cells", [["apple", "target", "pear"], ["answer", "word", "term"]])
def test_a_value_is_not_taken_for_a_lone_header(load, name, cells):
    assert load("\n".join([name, *cells])) == [{name.lower(): cell} for cell in cells]


@pytest.mark.parametrize("header", ["left,right", "Left,Right", "Left;Right"])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_row_of_values_is_not_taken_for_the_header(load, header, place):
    pairs = [["up", "down"], ["hot", "cold"]]
    pairs.insert(place, ["question", "answer"])
    text = "\n".join([header, *(header[4].join(pair) for pair in pairs)])
    assert load(text) == [{"left": left, "right": right} for left, right in pairs]


@pytest.mark.parametrize("text", ['price = "$5"\neq(price, cost)', "$x\tan apple", "a\fb"])
def test_a_users_text_is_not_taken_for_latex(load, text):
    assert load([{"text": text}], "jsonl") == [{"text": text}]


def test_a_32_bit_float_is_the_number_that_was_written(load, tmp_path):
    table = pyarrow.table({"answer": pyarrow.array([0.1], "float32")})
    pyarrow.parquet.write_table(table, tmp_path / "small.parquet")
    assert load((tmp_path / "small.parquet").read_bytes(), "parquet") == [{"answer": "0.1"}]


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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32"])
def test_usual_encodings_are_read(load, encoding):
    assert load(CSV.encode(encoding)) == ROWS
    assert load(json.dumps(ROWS, ensure_ascii=False).encode(encoding), "json") == ROWS


@pytest.mark.parametrize(("suffix", "text"), [("csv", CSV), ("jsonl", json.dumps(ROWS))])
@pytest.mark.parametrize("end", ["gz", "GZ", "bz2", "xz", "zst", "zip"])
def test_packed_text_is_read_and_named_as_the_file_in_it(load, tmp_path, suffix, text, end):
    assert load(packed(text.encode("utf-16"), suffix, end), f"{suffix}.{end}") == ROWS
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


@pytest.mark.parametrize("title", ["My rows,March\n", "rows\n", "My rows\nSaved today\n\n"])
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
    last = SENTENCES["cp1252"]
    text = "q,n\n" + "".join(f"{'x' * 300},{n}\n" for n in range(1_000)) + f'"{last}",0\n'
    assert load(text.encode(encoding))[-1]["q"] == last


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
        json.dumps({"version": 1, "data": ROWS}, indent=1),
        json.dumps({name: {"0": ROWS[0][name], "1": ROWS[1][name]} for name in ROWS[0]}, indent=1),
        json.dumps({name: {"1": ROWS[0][name], "5": ROWS[1][name]} for name in ROWS[0]}),
        json.dumps(dict(enumerate(ROWS))),
        json.dumps({"columns": list(ROWS[0]), "data": [list(row.values()) for row in ROWS]}),
        json.dumps({"data": ROWS}) + "\n",
    ],
    ids=["array", "lines", "wrapped", "pandas", "filtered", "index", "split", "line"],
)
def test_json_is_read_in_its_usual_shapes(load, text, suffix):
    assert load(text, suffix) == ROWS


def test_parquet_values_become_ones_that_json_can_hold(load):
    row = {"day": datetime.date(2024, 1, 2), "x": float("nan"), "__index_level_0__": 5}
    assert load([row], "parquet") == [{"day": "2024-01-02", "x": ""}]


def test_a_tool_or_a_call_from_parquet_has_only_its_own_parameters(load):
    def row(name, parameter, **more):
        schema = {"type": "object", "properties": {parameter: {"type": "string", **more}}}
        tools = [{"type": "function", "function": {"name": name, "parameters": schema}}]
        calls = [{"function": {"name": name, "arguments": {parameter: "x"}}}]
        turn = {"role": "assistant", "content": None, "tools": tools, "tool_calls": calls}
        return {"tools": tools, "chat": [turn], "notes": {"hint": more.get("description")}}

    rows = [row("forecast", "city"), row("convert", "currency", description="A code.")]
    assert load(rows, "parquet") == rows


@pytest.mark.parametrize("field", ["properties", "function", "functions", "tools", "toolbox"])
def test_nulls_from_parquet_stay_in_what_is_no_tool(load, field):
    body = {"name": "ion", "mass": 1, "charge": None}
    rows = [{"q": "a", field: body, "more": {field: [body], "parameters": body}}]
    assert load(rows, "parquet") == rows


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'3' * 64}\nsize 2845904\n"
REFUSED = {
    **{f"{end} pointer": (end, POINTER, "Git LFS pointer") for end in [*FORMATS, "csv.gz", "zip"]},
    "unquoted comma": ("csv", "q,answer\nx,1\nAdd 1, 2,3\n", "line 3: the row has 3 cells"),
    "open quote": ("csv", 'q,answer\nx,1\n"y,2\nz,3\n', "line 3: .*double quote"),
    "same name": ("csv", "q,Answer,answer\nx,1,2\n", "line 1: two columns are named 'answer'"),
    "workbook": ("csv", b"PK\x03\x04\x14\x00\x00\x9d\xff", "Save it as UTF-8"),
    "cut short": ("jsonl", '{"q": 1}\n\n{"q": \n', "line 3: not valid JSON"),
    "two golds": ("jsonl", '{"answer": 1, "answer": 2}', "line 1: .*two keys of one name"),
    "indented objects": ("jsonl", '{\n"q": 1\n}\n{\n"q": 2\n}', "line 4: not valid JSON"),
    "comma after a line": ("jsonl", '{"q": 1},\n{"q": 2}\n', "line 1: not valid JSON"),
    "not an object": ("json", '[{"q": 1}, 5]', "row 2: a row must be an object"),
    "two splits": ("json", '{"train": [{"q": 1}], "test": [{"q": 2}]}', r"\(train, test\)"),
    "deep": ("jsonl", '{}\n{"q": ' + "[" * 70 + "]" * 70 + "}", "row 2: .*at most 64 deep"),
    "very deep": ("json", "[" * 100_000, "line 1: maximum recursion depth"),
    "deep cell": ("csv", "q,x\na," + "[" * 70 + "]" * 70, "row 1: .*at most 64 deep"),
    "short header": ("csv", "q,x\na,b,c\nd,e,f\n", "line 2: the row has 3 cells"),
    "sentences": ("csv", "Text\nHello, world\nYes, please\n", "line 2: the row has 2 cells"),
    "ragged columns": ("json", '{"q": [1, 2], "a": [1]}', "same length"),
    "deep struct": ("parquet", [{"q": json.loads('{"a":' * 70 + "1" + "}" * 70)}], "64 deep"),
    "not parquet": ("parquet", "q,answer\n", "not a parquet file"),
    "not gzip": ("jsonl.gz", json.dumps(ROWS), "Not a gzipped file"),
    "cut gzip": ("csv.gz", gzip.compress(CSV.encode())[:-9], "ended before"),
    "not bz2": ("csv.bz2", CSV, "Invalid data"),
    "not xz": ("csv.xz", CSV, "not supported"),
    "not zst": ("csv.zst", CSV, "decompress"),
    "not zip": ("zip", CSV, "not a zip file"),
    "zip of notes": ("zip", zipped({"notes.md": ""}), "holds 0 data files"),
    "zip of splits": ("zip", zipped({"train.csv": CSV, "test.csv": CSV}), "Unpack it"),
    "few kanji": ("csv", "q\n整数個数値段整数個数\n".encode("cp932"), "Save it as UTF-8"),
    "lost backslash": ("jsonl", r'{"answer": "\frac{3}{2}"}', r"row 1: .*backslash.*\\\\frac"),
    "lost in text": ("jsonl", r'{"q": "2 \times 3"}', "row 1: q has lost a backslash"),
    "lost tan": ("jsonl", r'{"answer": "\tan x"}', "row 1: answer has lost a backslash"),
    "bad escape": ("jsonl", r'{"answer": "\sqrt{2}"}', r"line 1: .*written \\\\sqrt"),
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
    with pytest.raises(UserError, match=rf"(line|row) \d: {TOO_LARGE}"):
        load([{"q": "short"}, {"q": "x" * 2_000}], suffix)


@pytest.mark.parametrize(
    ("suffix", "start", "piece"),
    [
        ("jsonl", '{"q": "', "ab "),
        ("json", '[{"q": "', "ab "),
        ("csv", 'q,n\n"', "ab" * 500 + "\n"),
    ],
    ids=["jsonl", "json", "csv"],
)
def test_a_huge_packed_row_is_refused_before_it_is_in_memory(
    load, monkeypatch, suffix, start, piece
):
    monkeypatch.setattr("plumbing.data.values.MAX_ROW_SIZE", 2**20)
    megabyte = gzip.compress((piece * (2**20 // len(piece))).encode())
    content = gzip.compress(start.encode()) + megabyte * 3_000
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=TOO_LARGE):
            load(content, f"{suffix}.gz")
        assert tracemalloc.get_traced_memory()[1] < 50 * 2**20
    finally:
        tracemalloc.stop()


def test_a_json_file_of_one_line_may_be_longer_than_a_row(load, monkeypatch):
    monkeypatch.setattr("plumbing.data.values.MAX_ROW_SIZE", 1_000)
    rows = [{"q": n} for n in range(1_000)]
    assert load(json.dumps(rows), "json") == rows


def test_csv_cell_may_be_longer_than_pythons_default_limit(load):
    rows = [{"q": "x" * 200_000, "answer": "1"}]
    assert load(rows) == rows


@pytest.mark.parametrize("task", ["math", "mine.py"])
@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("gold", ["3,5", "1.250,50", "-0,125", "1 250,5", "12,5 %", "€3,50"])
def test_a_decimal_comma_is_named(load, capsys, task, suffix, gold):
    assert load([{"question": "How much?", "answer": gold}], suffix, task)[0]["answer"] == gold
    assert f"{gold}, may hold a spreadsheet's decimal comma" in capsys.readouterr().out


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_date_is_dropped_only_from_a_format_that_spreadsheets_save(load, capsys, suffix):
    rows = [{"problem": "Halve 4.", "answer": "2"}, {"problem": "Halve 1.", "answer": "2-Jan"}]
    is_sheet = suffix in ("csv", "tsv")
    assert load(rows, suffix, "math") == (rows[:1] if is_sheet else rows)
    assert ("spreadsheet's date" in capsys.readouterr().out) != is_sheet


@pytest.mark.parametrize(
    ("text", "task", "warning"),
    [
        ("question;solution\nHow much?;1,125", "math", "decimal comma"),
        ('question,answer\nHow much?,"1,125"', "math", None),
        ("question;answer\nHow much?;1,250,000", "math", None),
        ("question;answer\nAverage the values 3 and 4.;3,5", "math", "decimal comma"),
        ("question;answer\nFind all that she pays.;3,5", "math", "decimal comma"),
        ("question;answer\nFind all real x with (x-3)(x-5)=0.;3,5", "math", None),
        ("question;answer\nWhere?;(3,5)", "math", None),
        ("question;answer\nFind all roots.;3,5", "math", None),
        ("question;answer\nHow much?;2-x", "math", None),
        ("question,answer\nHow much?,1.23457E+11", "math", "rounding"),
        ("question,answer\nHow much?,2-Jan", "mine.py", "date"),
        ("question,answer\nHow much?,#DIV/0!", "mine.py", "error"),
    ],
)
def test_an_answer_that_a_spreadsheet_may_have_altered_gets_a_warning(
    load, capsys, text, task, warning
):
    assert len(load(text, task=task)) == 1
    assert re.findall(r"spreadsheet's (.*?)\.", capsys.readouterr().out) == (
        [warning] if warning else []
    )
