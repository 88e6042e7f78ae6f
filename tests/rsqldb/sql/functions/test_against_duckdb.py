"""Functions that DuckDB has too give its results on random columns. Where it raises, our row fails."""

import math

import duckdb
import pytest

from tests.rsqldb.sql.functions.harness import run
from tests.rsqldb.sql.functions.samples import DECLARED, sample_frame

ALIKE = """
tiny + tiny; small - small * small; i + j; i - j; i * j; big + large; big - large; big * large; i * big; -big; ABS(i)
i + 5; big - 5; i * 1000; -3 * big; x + y; x * i; d + e; d - i; d * tiny; -d; ABS(e); SIGN(i)
i < big; d >= e; x = y; x < d; s < t; p > q; ts <= later; day < ts; i IS DISTINCT FROM j; n BETWEEN tiny AND i
n IN (1, 2, NULL); n NOT IN (1, tiny, 5); d IN (0, 0.02, 1); x IN (0, 0.5); p AND q; p OR NOT q; p IS NOT TRUE
CASE WHEN p THEN i WHEN q THEN d END; CASE n WHEN 1 THEN s ELSE t END; COALESCE(tiny, big, 0); NULLIF(n, tiny)
ROUND(d); ROUND(e, 3); ROUND(x); FLOOR(e); CEIL(d); FLOOR(x); CEIL(x); CBRT(x); ATAN(x); ATAN2(d, e); EXP(n); DEGREES(d)
CAST(big AS INT); CAST(i AS TINYINT); CAST(e AS DECIMAL(8, 1)); CAST(big AS DECIMAL(12, 2)); CAST(wide AS DOUBLE)
CAST(digits AS BIGINT); TRY_CAST(digits AS INT); CAST(e AS STRING); CAST(big AS STRING); CAST(ts AS DATE)
CAST(ts AS TIME); CAST(day AS TIMESTAMP); CAST(i AS BOOLEAN)
LENGTH(s); UPPER(s); LOWER(s); s || t; CONCAT_WS(t, s, digits); SUBSTRING(s, ABS(n) + 1, 2); LEFT(s, ABS(n))
RIGHT(s, ABS(n)); TRIM(s); LTRIM(s, t); RTRIM(s, 'ab'); LPAD(s, ABS(n), 'xy'); RPAD(s, 7, 'é'); REPEAT(s, n); REVERSE(s)
REPLACE(s, 'a', t); TRANSLATE(s, 'aé', 'x'); POSITION(t IN s); INSTR(s, 'b'); STARTS_WITH(s, t); ENDS_WITH(s, t)
s LIKE t; s LIKE '%a_b%'; s LIKE '%é'; s ILIKE 'b%'; MD5(s); SHA1(s); SHA256(s); TO_BASE64(data); HEX(s)
HEX(big); BIN(big); ASCII(s)
YEAR(ts); QUARTER(day); MONTH(ts); WEEK(ts); DAYOFYEAR(ts); DAYOFMONTH(day); HOUR(ts); MINUTE(clock); SECOND(ts)
EXTRACT(ISODOW FROM ts); EXTRACT(CENTURY FROM day); DATE_TRUNC('hour', ts); DATE_TRUNC('quarter', ts)
DATE_TRUNC('week', ts); LAST_DAY(day); day - CAST(ts AS DATE); a[ABS(n) + 1]; r.name; a = b
"""
SPELT_OTHERWISE = {
    "i / j": "CASE WHEN j = 0 AND i IS NOT NULL THEN 'x'::INT ELSE i // j END",
    "d * e": "d * e::DECIMAL(28, 6)",
    "MOD(big, 7)": "big % 7",
    "MOD(e, 0.7)": "e % 0.7",
    "CAST(e AS INT)": "trunc(e)::INT",
    "TRUNCATE(e, 2)": "trunc(e, 2)",
    "GREATEST(i, d)": "CASE WHEN i > d THEN i WHEN i <= d THEN d END",
    "REPLACE(s, t || 'a', digits)": "replace(s, t || 'a', digits)",
    "SPLIT(s, ',')": "CASE WHEN s = '' THEN [] ELSE string_split(s, ',') END",
    "SPLIT_INDEX(s, 'a', 1)": "string_split(s, 'a')[2]",
    "REGEXP(s, 'a+[b ]')": "regexp_matches(s, 'a+[b ]')",
    "REGEXP_REPLACE(s, 'a+', digits)": "regexp_replace(s, 'a+', digits, 'g')",
    "REGEXP_EXTRACT_ALL(s, 'a(.)')": "regexp_extract_all(s, 'a(.)', 1)",
    "DATE_FORMAT(ts, 'yyyy-MM-dd HH:mm:ss.SSS EEE MMM')": "strftime(ts, '%Y-%m-%d %H:%M:%S.%g %a %b')",
    "DATE_FORMAT(day, 'yyyy D')": "strftime(day, '%Y %-j')",
    "TO_TIMESTAMP(DATE_FORMAT(ts, 'd/M/yyyy h:m a'), 'd/M/yyyy h:m a')": "date_trunc('minute', ts)",
    "TIMESTAMPDIFF(HOUR, ts, later)": "date_sub('hour', ts, later)",
    "TIMESTAMPDIFF(MONTH, ts, later)": "date_sub('month', ts, later)",
    "TIMESTAMPADD(MONTH, n, LEAST(GREATEST(ts, '1900-01-31'), '2100-01-31'))": (
        "CASE WHEN ts IS NOT NULL THEN least(greatest(ts, '1900-01-31'), '2100-01-31') + to_months(n) END"
    ),
    "CARDINALITY(a)": "len(a)",
    "ARRAY_CONTAINS(a, 2)": "list_contains(a, 2)",
    "ARRAY_SORT(words)": "list_sort(words, 'ASC', 'NULLS FIRST')",
    "ARRAY_REVERSE(a)": "CASE WHEN a IS NOT NULL THEN list_reverse(a) END",
    "ARRAY_MAX(a)": "list_max(a)",
    "ARRAY_SLICE(a, 2, n)": "a[2:CASE WHEN n = 0 THEN 1 ELSE n END]",
    "a || b": "a || b",
    "JSON_VALUE(doc, '$.a[1].b')": "doc ->> '$.a[1].b'",
}
PAIRS = {sql.strip(): sql for line in ALIKE.strip().splitlines() for sql in line.split(";")} | SPELT_OTHERWISE


@pytest.fixture(scope="module")
def oracle():
    with duckdb.connect() as connection:
        connection.register("arrow", sample_frame().drop("instant", "span", "m").to_arrow())
        connection.execute("CREATE TABLE samples AS SELECT * FROM arrow")
        yield connection


def agree(ours, theirs):
    if isinstance(ours, float) and theirs is not None:
        return math.isclose(ours, theirs, rel_tol=1e-12) or (math.isnan(ours) and math.isnan(theirs))
    return ours == theirs


@pytest.mark.parametrize(("ours", "theirs"), PAIRS.items(), ids=PAIRS)
def test_agrees(oracle, ours, theirs):
    outcome = run(ours, DECLARED, sample_frame())
    wanted = oracle.execute(f"SELECT TRY({theirs}) FROM samples").fetchall()
    differing = [
        (row, value, reason, expected)
        for row, ((value, reason), (expected,)) in enumerate(zip(outcome.rows(), wanted, strict=True))
        if not agree(None if reason else value, expected)
    ]
    assert differing == []
    if outcome["reason"].is_not_null().any():
        with pytest.raises(duckdb.Error):
            oracle.execute(f"SELECT {theirs} FROM samples").fetchall()
