"""Spreadsheets and JSON documents, as people save them."""

import csv
import datetime
import gzip
import io
import json
import re
import zipfile
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from criticr_jax import CriticrError
from criticr_jax.data.passages import Passage
from tests import processes, tiny
from tests.data.reading import read_corpus, read_questions

HEADER = ["id", "question", "answer"]
ROWS = [[7, 'Who said "Zoë; no, no"?', "Röntgen"], [8, "Two\nlines?", 1999]]
EXPECTED = [("7", ROWS[0][1], ("Röntgen",)), ("8", "Two\nlines?", ("1999",))]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
SEEDED = settings(derandomize=True, max_examples=100, deadline=None, database=None)


def read(path, **options):
    return [(q.id, q.question, q.golden_answers) for q in read_questions([path], **options)]


def delimited(rows=(HEADER, *ROWS), **dialect):
    text = io.StringIO(newline="")
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def workbook(formats=(), **sheets):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cell, number_format in formats:
            sheet[cell].number_format = number_format
    book.save(saved)
    return saved.getvalue()


def parquet(records):
    saved = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), saved)
    return saved.getvalue()


def zipped(name, data):
    with zipfile.ZipFile(saved := io.BytesIO(), "w") as archive:
        archive.writestr("__MACOSX/._" + name, b"\0\5")
        archive.writestr(name, data)
    return saved.getvalue()


UNTIDY = [["Questions"], [], [" ID", "QUESTION ", "Answer", ""], ROWS[0], ["", "", ""], ROWS[1]]
AS_TEXT = [record | {"answer": str(record["answer"])} for record in RECORDS]
SAVED = {
    "clean.csv": delimited().encode(),
    "mark.csv": delimited().replace("Two\n", "Two\r\n").encode("utf-8-sig"),
    "old mac.CSV": delimited(lineterminator="\r", quoting=csv.QUOTE_ALL).encode(),
    "semicolons.csv": ("sep=;\r\n" + delimited(UNTIDY, delimiter=";")).encode(),
    "joined.tsv": delimited([HEADER, ROWS[0], UNTIDY[2][:3], ROWS[1]], delimiter="\t").encode(),
    "numbered.csv": delimited(
        [["Question #", "ID", "Question", "Answer"], *([0, *row] for row in ROWS)]
    ).encode(),
    "graded.csv": delimited(
        [[*HEADER[:2], "ground truth", "answer"], *([*row, "guess"] for row in ROWS)]
    ).encode(),
    "with lists.json": "\n".join(json.dumps({"documents": []} | r) for r in RECORDS).encode(),
    "pandas.csv": delimited([HEADER, *([f"{id_}.0", *rest] for id_, *rest in ROWS)]).encode(),
    "unicode.txt": delimited(delimiter="\t").encode("utf-16"),
    "packed.csv.gz": gzip.compress(delimited().encode("utf-16")),
    "packed.csv.zip": zipped("q.csv", delimited()),
    "untidy.xlsx": workbook(notes=[["Read me"]], data=[[None, *row] for row in UNTIDY]),
    "packed.xlsx.gz": gzip.compress(workbook(data=[HEADER, *ROWS])),
    "clean.parquet": parquet(AS_TEXT),
    "inside.parquet.gz": parquet(AS_TEXT),
    "outside.parquet.gz": gzip.compress(parquet(AS_TEXT)),
    "list.json": json.dumps(RECORDS).encode("utf-8-sig"),
    "wrapped.json": json.dumps({"v": {"data": []}, "Data": RECORDS}, indent=1).encode("utf-16"),
    "one line.json": json.dumps({"data": RECORDS, "version": 1.5}).encode(),
    "lines.json": "\n".join(map(json.dumps, RECORDS)).encode(),
    "pretty.json": "".join(json.dumps(record, indent=1) for record in RECORDS).encode(),
    "powershell.jsonl": "\r\n".join(map(json.dumps, RECORDS)).encode("utf-16"),
}


@pytest.mark.parametrize("name", SAVED)
def test_questions_read_the_same_however_they_were_saved(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert read(tmp_path / name) == read(tmp_path / name, need_answers=False) == EXPECTED


def test_a_code_page_is_named_and_never_guessed(tmp_path):
    (path := tmp_path / "q.csv").write_bytes(delimited().encode("cp1252"))
    with pytest.raises(CriticrError, match=r"line 2: the text is not UTF-8.* --encoding cp1252"):
        read(path)
    assert read(path, encoding="cp1252") == EXPECTED
    path.write_bytes(delimited().encode("utf-8-sig"))
    assert read(path, encoding="cp1252") == EXPECTED
    path.write_bytes(delimited().encode())
    with pytest.raises(CriticrError, match="is UTF-8, and would be garbled"):
        read(path, encoding="cp1252")
    path.write_bytes(b"question,answer\na,b\n\x81,c")
    with pytest.raises(CriticrError, match="line 3"):
        read(path, encoding="cp1252")


@pytest.mark.parametrize(
    ("cell", "answers"),
    [
        ('["a", "b, c"]', ("a", "b, c")),
        ("""['a', "b's"]""", ("a", "b's")),
        ("['a' 'b'\n 'c']", ("a", "b", "c")),
        ("[1999, 'a']", ("1999", "a")),
        (" 1999.0", ("1999", "1999.0")),
        ("[sic] a; b", ("[sic] a; b",)),
    ],
)
def test_a_cell_may_list_answers(tmp_path, cell, answers):
    (path := tmp_path / "q.csv").write_text(delimited([["question", "answers"], ["q", cell]]))
    assert read(path) == [("1", "q", answers)]


def test_columns_are_numbered_or_named(tmp_path):
    (path := tmp_path / "q.csv").write_text(
        "Question,Answer 1,Answer 2,Frage,A\n\nq,a,b,f,x\nr,c\n"
    )
    assert read(path) == [("1", "q", ("a", "b")), ("2", "r", ("c",))]
    named = {"question": "frage", "answer": ["A", "Answer 2"]}
    assert read(path, columns=named, skip_bad_lines=True) == [("1", "f", ("x", "b"))]
    with pytest.raises(CriticrError, match=r"found: Question, Answer 1.*Typo, as --columns says"):
        read(path, columns={"question_id": "Typo"})


BAD = {
    "comma.csv": (b"question,answer\na,b\nwho, then?,c", "line 3: it has 3 cells"),
    "quote.csv": (b'question,answer\n"a,b\nc,d\n', "line 2: its quotes do not pair up"),
    "twice.csv": (b"question,answer,Answer\na,b,c", "line 1: two columns are named"),
    "swapped.csv": (b"question,answer\na,b\nAnswer,Question\nc,d", "line 3: a second header"),
    "two.json": (b'{"questions": [], "passages": []}', "passages is a second list"),
    "bare.csv": (b"who?,me\n", "no header.*found: who\\?, me.*--columns"),
    "empty.csv": (b"question,answer\n", "holds no questions"),
    "long.csv": (b"question,answer\n" + b"a" * 100_001 + b",b", "line 2.*limit of 100,000"),
    "date.xlsx": (
        workbook(s=[HEADER, ROWS[0], [2, "When?", datetime.date(1969, 7, 20)]]),
        "s, row 3: answer is a date.*as text",
    ),
    "share.xlsx": (workbook([("C2", "0%")], s=[HEADER, [1, "q", 0.5]]), "row 2.*shown as 0%"),
    "error.xlsx": (workbook(s=[HEADER, [1, "q", "#N/A"]]), "row 2: answer is the error #N/A"),
    "two.xlsx": (workbook(a=[HEADER], b=[HEADER]), r"sheets that fit: a, b.*two\.xlsx:a"),
    "text.xlsx": (b"question,answer", "cannot be read"),
    "method.csv.zip": (
        re.sub(rb"(?s)(PK\x01\x02.{6})\0", rb"\1\t", zipped("q", "a")),
        "cannot be read",
    ),
    "old.xls": (b"", "Save it as xlsx or CSV"),
    "other.parquet": (parquet([{"a": 1}]), "Keys found: a"),
    "cut.parquet": (parquet(AS_TEXT)[:-9], "cannot be read"),
    "comma.json": (b'[{"question": "a", "answer": 1},\n\n{"q" 2}]', "line 3, record 2: not valid"),
    "cut.json": (json.dumps(RECORDS).encode()[:-1], "record 3: not valid JSON"),
    "latin.json": (b'[\n{"question": "\xe9"}]', "line 2, record 1: the text is not UTF-8"),
    "flat.json": (b'["a"]', "record 1: found a JSON str"),
}


@pytest.mark.parametrize("name", BAD)
def test_what_is_ambiguous_or_broken_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(BAD[name][0])
    with pytest.raises(CriticrError, match=f"{name}.*{BAD[name][1]}"):
        read(tmp_path / name)


def test_a_tsv_that_quotes_nothing_keeps_its_quotes_and_rows(tmp_path):
    texts = ['"Hey Jude" is a song', '"To be or not', "plain", 'he said so."']
    lines = (f"{number}\t{text}\n" for number, text in enumerate(texts))
    (path := tmp_path / "c.tsv").write_text("id\ttext\n" + "".join(lines))
    assert [passage.contents for passage in read_corpus(path)] == texts


def test_a_sheet_is_named_after_a_colon(tmp_path):
    dated = [[*row, datetime.date.today()] for row in ROWS]
    sheets = workbook(train=[HEADER, ROWS[0]], dev=[[*HEADER, "written"], *dated])
    (tmp_path / "q.xlsx").write_bytes(sheets)
    assert read(tmp_path / "q.xlsx:dev") == EXPECTED
    with pytest.raises(CriticrError, match=r"no sheet test.*train, dev"):
        read(tmp_path / "q.xlsx:test")


def test_input_past_a_limit_is_refused_in_little_memory(tmp_path):
    """Each file unpacks to 1 GiB, which is more than the process may hold."""
    files = {
        "line.jsonl.gz": (b'{"question": "', b"a"),
        "line.csv.gz": (b"question,answer\n", b"a"),
        "quote.csv.gz": (b'question,answer\n"', b"a" * 1023 + b"\n"),
        "text.json.gz": (b'[{"question": "', b"a"),
        "deep.json.gz": (b"", b"["),
        "document.txt.gz": (b"", b"a" * 1023 + b"\n"),
    }
    for name, (start, repeated) in files.items():
        filling = gzip.compress(repeated * (2**20 // len(repeated)))
        (tmp_path / name).write_bytes(gzip.compress(start) + filling * 1024)
    code = """if True:
        import pathlib, psutil, resource, sys
        from criticr_jax import CriticrError
        from tests.data.reading import read_corpus, read_questions
        most = psutil.Process().memory_info().vms + 2**29
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
        for path in pathlib.Path(sys.argv[1]).iterdir():
            try:
                read_corpus(path) if "document" in path.name else read_questions([path])
            except CriticrError as error:
                print(error)"""
    errors = processes.python(code, tmp_path).splitlines()
    assert len(errors) == len(files) and all("limit of" in error for error in errors), errors


_TEXT = st.text(st.sampled_from("aé ,;\t|\"'\n\u2028=[]\\"), max_size=6).map(lambda t: f"<{t}>")


@SEEDED
@given(
    st.lists(st.tuples(_TEXT, _TEXT), min_size=1, max_size=3),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_text_survives_a_table(tmp_path_factory, rows, separator, encoding):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(delimited([HEADER[1:], *rows], delimiter=separator).encode(encoding))
    assert [(question, *answers) for _, question, answers in read(path)] == rows


@SEEDED
@given(st.sampled_from(list(SAVED)), st.integers(0, 10**4), st.binary(max_size=3))
@example("clean.parquet", 128, b"\x00\x80")
def test_any_damage_is_read_or_refused(tmp_path_factory, name, place, damage):
    data, path = SAVED[name], tmp_path_factory.getbasetemp() / name
    path.write_bytes(data[: (at := place % len(data))] + damage + data[at + 2 :])
    try:
        assert read(path)
    except CriticrError as error:
        assert name in str(error)


_PASSAGE_ROWS = st.fixed_dictionaries(
    {"text": st.sampled_from(["a", "", 5])},
    optional={"title": st.sampled_from(["T", "", " ", None, 3]), "contents": st.just("c")},
)


@SEEDED
@given(st.lists(_PASSAGE_ROWS, min_size=1, max_size=3), st.sampled_from([int, " {}".format]))
def test_reading_rows_at_once_equals_reading_each(tmp_path_factory, rows, to_id):
    rows = [{"id": to_id(number), **row} for number, row in enumerate(rows)]
    path = tiny.write_lines(tmp_path_factory.getbasetemp() / "rows.jsonl", rows)
    # A list is read a record at a time.
    (listed := Path(path).with_suffix(".json")).write_text(json.dumps(rows))
    assert read_corpus(path) == read_corpus(listed)
    keys = ["title", "id", "text"]
    cells = [[row.get(key) for key in keys] for row in rows]
    tables = {"same.csv": [keys, *cells], "untidy.csv": [keys, [], *cells, keys]}
    for name, table in tables.items():
        path.with_name(name).write_text(delimited(table))
    assert read_corpus(path.with_name("same.csv")) == read_corpus(path.with_name("untidy.csv"))


def test_a_corpus_may_be_a_table(tmp_path):
    rows = [{"id": 1, "text": 'a "b"', "title": "T"}, {"id": 2, "text": "c", "title": ""}]
    expected = [Passage("1", 'T\na "b"'), Passage("2", "c")]
    files = {
        "dpr.tsv": delimited([rows[0], *(row.values() for row in rows)], delimiter="\t").encode(),
        "shards/0.parquet": parquet(rows[:1]),
        "shards/1.parquet": parquet([rows[1] | {"title": None}]),
        "shards/LICENSE.txt": b"Terms",
        "whole.parquet": parquet([row | {"vector": [1.0]} for row in rows]),
        "no ids.xlsx": workbook(s=[["Contents", "Title"], ['a "b"', "T"], [], ["c"]]),
    }
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    for name in {name.partition("/")[0] for name in files}:
        assert read_corpus(tmp_path / name) == expected
