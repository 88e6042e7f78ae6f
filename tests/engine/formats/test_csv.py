import csv
import io
import random
from datetime import date
from decimal import Decimal

import polars as pl
import pytest

from rsqldb_engine.core.batch import TIMESTAMP
from rsqldb_engine.formats.protocols import FormatError
from tests.engine.formats.decoding import decode, encode, texts
from tests.engine.formats.files import read_file
from tests.engine.formats.test_json import EVERY_TYPE

CSV = {"format": "csv"}
COLUMNS = {"user_id": pl.Int32, "name": pl.String, "price": pl.Decimal(9, 2)}
ROWS = [(1, "Zoë", Decimal("1234.50")), (2, "李", None)]


@pytest.mark.parametrize(
    "content",
    [
        "user_id,name,price\n1,Zoë,1234.5\n2,李,\n",
        "1,Zoë,1234.5\n2,李,",
        "1;Zoë;1234.5\n2;李;NULL",
        "\ufeffUSER_ID,Name,Price\r\n1,Zoë,1234.5\r\n2,李,\r\n",
        "user_id,name,price\r1,Zoë,1234.5\r2,李,\r",
        "Sales by name,,\nname\n,,\nUser ID,name,price\n\n1,Zoë,1234.5\n,,\n2,李,\n \n",
        "sep=;\nuser_id;name;price\n1;Zoë;1.234,5\n2;李;\n",
        "price\tspare\tname\tuser_id\n1234,5\tx\tZoë\t1\n\t\t李\t2\n",
        '"user_id","name","price"\n"1","Zoë","1,234.50"\n"","",""\n"2","李",""\n',
        'user_id, name, price\n1, "Zoë", 1234.5\n2, 李, \n',
        ",user_id,name,price,,\n0,1,Zoë,1234.5,,\n1,2,李,,,\n",
        "user_id|name|price\n1|Zoë|1 234,5\nuser_id|name|price\n2|李|\n",
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    assert read_file(tmp_path, content, COLUMNS, CSV) == (ROWS, [])


def test_where_everything_is_quoted_so_is_null(tmp_path):
    assert read_file(tmp_path, '"user_id","name","price"\n"1","",""\n', COLUMNS, CSV) == ([(1, None, None)], [])


@pytest.mark.parametrize("cell", ["(1234.5)", "1234.5-", "-$1,234.50", "($1,234.50)", "-1.234,5 €", "−１２３４．５"])
def test_numbers_as_accounts_show_them(cell):
    assert decode({"v": pl.Float64}, [f'"{cell}"'], CSV) == [(-1234.5,)]


def test_a_column_that_the_header_lacks_is_null_with_a_warning(tmp_path, caplog):
    assert read_file(tmp_path, "name,user_id\na,1\n", COLUMNS, CSV) == ([(1, "a", None)], [])
    assert "lacks price" in caplog.text


def test_a_header_of_other_names_is_skipped_on_request(tmp_path):
    assert read_file(tmp_path, "a,b,c\n1,x,\n", COLUMNS, CSV | {"csv.header": "true"}) == ([(1, "x", None)], [])


def test_broken_rows_cost_themselves_alone_and_name_their_lines(tmp_path):
    content = 'user_id,name,price\n1,"two\nlines",1\n2,"open,1\n3,5" pipe,1\n4,short\n5,"a, b",x\n6,"",1\n7,a,1,more\n'
    rows, rejects = read_file(tmp_path, content, COLUMNS, CSV)
    assert [row[:2] for row in rows] == [(1, "two\nlines"), (3, '5" pipe'), (6, "")]
    assert rejects == [
        (4, "not valid CSV: a quote is not closed, or text follows it", '2,"open,1'),
        (6, "the row has 2 cells where 3 are expected", "4,short"),
        (7, "column price: 'x' is not a DECIMAL(9, 2)", '5,"a, b",x'),
        (9, "the row has 4 cells where 3 are expected", "7,a,1,more"),
    ]


def test_the_last_row_may_have_line_breaks_and_no_end(tmp_path):
    assert read_file(tmp_path, '1,"a\n\nb",', COLUMNS, CSV) == ([(1, "a\n\nb", None)], [])


def test_files_that_python_writes_read_back(tmp_path):
    rng = random.Random(1)
    rows = [(n, *("x" + "".join(rng.choices('a,"\n\r ;', k=rng.randrange(6))) for _ in "ab")) for n in range(60)]
    content = io.StringIO()
    csv.writer(content).writerows([("n", "a", "b"), *rows])
    assert read_file(tmp_path, content.getvalue(), {"n": pl.Int32, "a": pl.String, "b": pl.String}, CSV) == (rows, [])


@pytest.mark.parametrize(
    ("dtype", "cell", "advice", "option", "value"),
    [
        (pl.Float64, "1,234", "csv.decimal-separator", ",", 1.234),
        (pl.Float64, "1,234", "csv.decimal-separator", ".", 1234),
        (pl.Int32, "1.000", "csv.decimal-separator", ",", 1000),
        (pl.Date, "01/02/2025", "date.order", "dmy", date(2025, 2, 1)),
        (pl.Date, "01/02/2025", "date.order", "mdy", date(2025, 1, 2)),
    ],
)
def test_an_ambiguous_cell_names_the_option_that_settles_it(dtype, cell, advice, option, value):
    options = CSV | {"csv.field-delimiter": ";"}
    [reason] = decode({"v": dtype}, [cell], options)
    assert "ambiguous" in reason
    assert f"'{advice}'" in reason
    assert decode({"v": dtype}, [cell], options | {advice: option}) == [(value,)]


@pytest.mark.parametrize(("dtype", "cell"), [(TIMESTAMP, "45658.5"), (pl.Date, "45658"), (pl.Int64, "1.23457E+12")])
def test_what_a_spreadsheet_has_spoilt_is_refused(dtype, cell):
    assert "spreadsheet" in decode({"v": dtype}, [cell], CSV)[0]


def test_a_topic_skips_the_header_and_keeps_a_row_of_nulls():
    assert decode(COLUMNS, ["user_id,NAME,price", ",,", '1,"a\nb",2'], CSV) == [None, (None,) * 3, (1, "a\nb", 2)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"csv.field-delimiter": "\\t", "csv.null-literal": "-1"},
        {"csv.decimal-separator": ",", "csv.quote-character": "'"},
    ],
)
def test_every_type_reads_back(options):
    written = texts(encode(EVERY_TYPE, CSV | options).values)
    assert decode(EVERY_TYPE.schema, written, CSV | options) == EVERY_TYPE.rows()


def test_formulas_stay_text_for_people_and_read_back(tmp_path):
    frame = pl.DataFrame({"s": ["=1+1", "@a", "'=b", "-5", "-x"], "n": -1})
    written = texts(encode(frame, CSV, for_people=True).values)
    assert written == ["'=1+1,-1", "'@a,-1", "''=b,-1", "-5,-1", "'-x,-1"]
    assert read_file(tmp_path, "\n".join(written), frame.schema, CSV) == (frame.rows(), [])
    assert texts(encode(frame, CSV).values)[0] == "=1+1,-1"


def test_a_bad_option_is_named():
    with pytest.raises(FormatError, match=r"'csv\.field-delimiter' is ';;'"):
        decode(COLUMNS, [], CSV | {"csv.field-delimiter": ";;"})


EVENTS = {"id": pl.Int32, "type": pl.String, "page": pl.String}


@pytest.mark.parametrize(
    ("content", "ids"),
    [
        ("1,click,home\n2,type,page\n3,view,home\n", [1, 2, 3]),
        ("1,type,page\n2,view,home\n", [1, 2]),
        ("1,,\n2,page,type\n", [1, 2]),
        ("1,click,home\nid,type,page\n2,view,home\n", [1, 2]),
        ("Events\nhome,1,click\npage,id,type\nshop,2,view\n", [1, 2]),
        ("Events,,\nExported on,Monday,\nid,type,page\n1,view,home\n", [1]),
    ],
)
@pytest.mark.parametrize("wanted", [["id"], ["page"]])
def test_no_row_that_could_be_data_is_dropped(tmp_path, content, ids, wanted):
    rows, rejects = read_file(tmp_path, content, EVENTS, CSV, wanted=wanted)
    assert (len(rows), rejects) == (len(ids), [])
    assert wanted != ["id"] or rows == [(each,) for each in ids]


@pytest.mark.parametrize(
    ("content", "options", "count"),
    [
        ("click,home\ntype,page\nview,shop\n", {}, 3),
        ("type,page\nview,shop\n", {"csv.header": "false"}, 2),
        ("Events,\ntype,page\nview,shop\n", {}, 1),
    ],
)
def test_a_header_among_text_columns(tmp_path, content, options, count):
    rows, _ = read_file(tmp_path, content, {"type": pl.String, "page": pl.String}, CSV | options)
    assert len(rows) == count
