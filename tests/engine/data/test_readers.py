import csv
import gzip
import io
import json
import os
import tracemalloc
from pathlib import Path

import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from branchwise.engine import InputError
from branchwise.engine.data.dataset import DataConfig
from branchwise.engine.data.readers import read_rows, structure

NAMES = {"question", "answer"}
ROWS = [{"question": 'Zoë\u2019s "x", in €;\nhalf?', "answer": "0.5"}, {"question": "# of 1, 2, 3?", "answer": "3"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FRAME = pandas.DataFrame(ROWS)


def table(rows=ROWS, **options):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **options).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def parquet(columns, **options):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file, **options)
    return file.getvalue()


def read(folder, content):
    (folder / "file.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_rows(folder / "file.txt", NAMES))


CSV = table()
BODY = CSV.partition("\n")[2]
TEXTS = {
    "jsonl": LINES,
    "json": json.dumps(ROWS, indent=2),
    "csv": CSV,
    "tsv": table(delimiter="\t"),
    "semicolons": table(delimiter=";"),
}
SAVINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-no-bom": lambda text: text.encode("utf-16-be"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252") + b"\x1a",
    "old-mac": lambda text: text.replace("\n", "\r"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "fenced": lambda text: f"\n```text\n{text}\n```\n",
}
FORMS = {
    "pretty": "".join(json.dumps(row, indent=2) for row in ROWS),
    "comments": "// made today\n" + LINES.replace("}\n", "},\n# next\n"),
    "joined-lists": json.dumps(ROWS[:1]) + json.dumps(ROWS[1:]),
    "wrapped": json.dumps({"version": 1, "examples": ROWS}),
    "keyed": json.dumps(dict(zip("ab", ROWS, strict=True))),
    "columns": json.dumps(FRAME.to_dict("list")),
    "pandas": FRAME.to_json(),
    "pandas-split": FRAME.to_json(orient="split"),
    "pandas-index": FRAME.to_csv(),
    "parquet": parquet(FRAME),
    "gzipped-parquet": gzip.compress(parquet(FRAME)),
    "title": "[Draft] Sums, easy; and more,\n,\nExported,today\n" + CSV,
    "column-groups": "Question,,Answer\n" + table([{"n": "1", **row} for row in ROWS]),
    "sep-line": "sep=;\n" + TEXTS["semicolons"],
    "blank-rows": CSV.replace("0.5\n", "0.5\n\n,\n   \n") + ",\n,",
    "header-case": " QUESTION , Answer ,\n" + BODY,
    "quoted": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "joined-tables": table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]),
    "pipes": table(delimiter="|").replace("answer\n", "answer\n---|---\n"),
}


def values(rows):
    return [{name: row.fields[name] for name in NAMES} for row in rows]


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("container", TEXTS)
def test_a_file_gives_the_same_rows_however_it_was_saved(tmp_path, container, saving):
    assert values(read(tmp_path, SAVINGS[saving](TEXTS[container]))) == ROWS


@pytest.mark.parametrize("form", FORMS)
def test_a_file_gives_the_same_rows_however_it_is_laid_out(tmp_path, form):
    assert values(read(tmp_path, FORMS[form])) == ROWS


@pytest.mark.parametrize("chunk", range(24, 44))
def test_rows_and_comments_may_straddle_the_read_buffer(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr("branchwise.engine.data.readers._CHUNK", chunk)
    rows = read(tmp_path, (FORMS["comments"] + "// " + "long " * 20 + "\n") * 8)
    assert (values(rows), rows[-1].where[-7:]) == (ROWS * 8, "line 46")


@given(st.lists(st.text('a,;\t|"\n #é', max_size=8), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_no_text_in_a_cell_adds_or_drops_a_row(tmp_path_factory, texts, delimiter):
    rows = [{"question": f"q{text}", "answer": f"{text.strip()}1"} for text in texts]
    assert values(read(tmp_path_factory.getbasetemp(), table(rows, delimiter=delimiter))) == rows


def test_a_pipe_is_read_like_a_file():
    source, sink = os.pipe()
    os.write(sink, gzip.compress(CSV.encode()))
    os.close(sink)
    with os.fdopen(source):
        assert values(read_rows(Path(f"/dev/fd/{source}"), NAMES)) == ROWS


def test_tsv_with_no_quoting_keeps_its_quotes(tmp_path):
    assert read(tmp_path, 'question\tanswer\n"Hi" has how many?\t2')[0].fields["question"] == '"Hi" has how many?'


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Ile jabłek ma Michał jeśli zjadł pięć jabłek i dał siostrze trzy?"),
        ("cp1251", "Сколько яблок?"),
        ("cp1252", "Größe ………… ½ of 20°"),
        ("cp1250", "Kolik jablek má Jiří když snědl čtyři?"),
        ("cp1254", "Ayşe'nin kaç elması kaldı?"),  # noqa: RUF001
        ("cp1257", "Cik ābolu ir Jānim ja viņš apēda četrus?"),
        ("gb18030", "小明有几个苹果"),
    ],
)
def test_a_windows_encoding_is_found_however_late_it_shows(tmp_path, encoding, text):
    content = ("question,answer\n" + "plain,1\n" * 5000 + f"{text},2\n").encode(encoding)
    assert read(tmp_path, content)[-1].fields["question"] == text


@pytest.mark.parametrize("cell", ['"""\nWrite f.\n"""', "\nWhy?", "---\ntitle"])
def test_a_cell_may_start_with_a_line_that_holds_no_value(tmp_path, cell):
    quoted = cell.replace('"', '""')
    assert [row.fields["question"] for row in read(tmp_path, f'question,answer\n"{quoted}",1\n')] == [cell]


def test_an_infinity_stays_a_value_and_nan_is_a_blank(tmp_path):
    (row,) = read(tmp_path, '{"question": [1, -Infinity], "answer": NaN}')
    assert row.fields == {"question": [1, float("-inf")], "answer": None}


def test_an_ascii_file_is_announced_as_that(tmp_path):
    assert read(tmp_path, "question,answer\nfrom a\fPDF,1\n")[0].layout.encoding == "ascii"


def test_an_encoding_can_be_given_outright(tmp_path):
    (path := tmp_path / "file").write_bytes("question,answer\nСколько?,2".encode("koi8-r"))  # noqa: RUF001
    assert DataConfig(str(path), encoding="koi8-r").load("all")[0].question == "Сколько?"
    for encoding, message in {"utf-8": "not utf-8 text throughout", "base64": "data.encoding cannot be"}.items():
        with pytest.raises(InputError, match=message):
            DataConfig(str(path), encoding=encoding).load("all")


def test_single_precision_numbers_keep_their_spelling(tmp_path):
    rows = read(tmp_path, parquet({"answer": pyarrow.array([12345.67, float("nan")], "float32")}))
    assert [row.fields["answer"] for row in rows] == [12345.67, None]


@pytest.mark.parametrize("cell", ['["a b", "it\'s"]', "['a b', \"it's\"]", "['a b'\n \"it's\"]"])
def test_a_list_in_a_cell_is_read_as_json_python_or_numpy_print_it(cell):
    assert structure(cell) == ["a b", "it's"]


FAULTS = [
    ("", "has no rows"),
    ("question,answer\n,\n", "has no rows"),
    ("[]", "has no rows"),
    (LINES + '{"question": "a", "ans', "line 3: .*not JSON"),
    ('{\n"answer": 1,\n}', "line 1: .*a comma before a closing bracket on line 3"),
    ("oops\n" + LINES, "line 1: .*not JSON"),
    ('{"answer": 1, "answer": 2}', "line 1: .*'answer' twice"),
    ('{"answer": 1, "Answer": 2}', "line 1: two columns are both called 'answer'"),
    ('[{"answer": 1}, 7]', r"line 1 \(row 2\): a row must be a JSON object"),
    (json.dumps(ROWS)[:-1], "cut short"),
    (json.dumps({"train": ROWS, "test": ROWS}), "several lists of rows: train, test"),
    ('{"question": ["a", "b"], "answer": [1]}', "columns of different lengths"),
    ("[" * 100_000, "nested over 64"),
    ('{"a":' * 65 + "1" + "}" * 65, "nested over 64"),
    ('{"a": ' + "9" * 5000 + "}", "enormous number"),
    (CSV + "What is 1,200 + 1?,1201\n", "line 5: the row has 3 cells.*quote text"),
    (CSV + "What is\n", "line 5: the row has 1 cell,"),
    ('question,answer\n"What is,2\nAnd this,3\n', "line 2: a quoted cell does not end"),
    ("question,answer,Answer\na,1,2", "line 1: two columns are both called 'answer'"),
    ("just\nwords\n", "line 1 is neither JSON nor a header"),
    ("\n" * 100 + CSV, "no header in its first 100 lines"),
    ("a," * 20_000, "at most 16384 columns"),
    (LINES.encode() * 300 + LINES.encode("cp1252"), "not utf-8 text throughout"),
    (CSV.encode("utf-16")[:-1], "not utf-16 text throughout"),
    (gzip.compress(CSV.encode())[:-9], "damaged gzip"),
    (parquet(FRAME)[:-9], "damaged Parquet"),
    (b"PK\x03\x04....", "a zip archive, and not a whole .xlsx"),
    (b"\x7fELF\x02\x00\x00,\x00", "is not text"),
]


@pytest.mark.parametrize(("content", "message"), FAULTS, ids=range(len(FAULTS)))
def test_a_bad_file_is_refused_with_its_name_the_line_and_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=f"file.txt.*{message}"):
        read(tmp_path, content)


@pytest.mark.parametrize("start", ['{"question": "', "question,answer\n", "{}\n//"])
def test_an_endless_row_is_refused(tmp_path, start):
    with pytest.raises(InputError, match=r"line \d.* over 33554432 characters"):
        read(tmp_path, start + "a" * (2**25 + 2**19))


def test_endless_blank_lines_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("branchwise.engine.data.readers.delimited.MAX_BLANK_LINES", 500)
    with pytest.raises(InputError, match=r"line 505: .* at most 500 blank lines"):
        read(tmp_path, CSV + "\n" * 1000)


def test_a_gzip_bomb_is_refused_long_before_its_end(tmp_path):
    with pytest.raises(InputError, match="decompression bomb"):
        read(tmp_path, gzip.compress(b"\n" * 2**20) * 7000 + b"never reached")


def test_a_parquet_bomb_is_refused(tmp_path):
    repeated = pyarrow.DictionaryArray.from_arrays([0] * 1000, ["a" * 2**17])
    with pytest.raises(InputError, match="decompression bomb"):
        read(tmp_path, parquet({"question": repeated}, store_schema=False))


@pytest.mark.parametrize("start", ["", "question,answer\n"], ids=["jsonl", "csv"])
def test_memory_does_not_grow_with_a_gzipped_file(tmp_path, start):
    def peak(count):
        line = "a" * 1000 + ",1\n" if start else json.dumps({"question": "a" * 1000}) + "\n"
        (tmp_path / "file").write_bytes(gzip.compress((start + line * count).encode()))
        tracemalloc.start()
        assert sum(1 for _ in read_rows(tmp_path / "file", NAMES)) == count
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(10_000) < peak(1000) + 1_000_000
