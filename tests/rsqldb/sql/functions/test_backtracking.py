import polars as pl

from rsqldb.sql.functions.algorithms import regex_matching
from tests.rsqldb.sql.functions.harness import run


def test_a_text_that_takes_too_long_fails_alone(monkeypatch):
    monkeypatch.setattr(regex_matching, "TIME_LIMIT_S", 0.3)
    texts = pl.DataFrame({"s": ["aa", "a" * 200 + "b", None, "ab"]})
    outcome = run("REGEXP(s, '^(?=a)(a|aa)+$')", "s STRING", texts)
    assert outcome["value"].to_list() == [True, None, None, False]
    assert outcome["reason"].is_not_null().to_list() == [False, True, False, False]
    assert "takes more than 0.3 s on 'aaa" in outcome["reason"][1]


def test_a_final_dollar_stays_linear_before_a_line_break():
    outcome = run("REGEXP(s, '^(a|aa)+$')", "s STRING", pl.DataFrame({"s": ["a" * 200 + "b\n", "aaa\n"]}))
    assert outcome.rows() == [(False, None), (True, None)]
