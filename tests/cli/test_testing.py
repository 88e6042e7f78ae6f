"""`rsqldb test`."""

import pytest

from tests.cli.command import Command

JOB = """
CREATE TABLE t (k STRING, n INT) WITH ('connector' = 'filesystem', 'path' = 'absent', 'format' = '${format}');
CREATE TABLE u AS SELECT k, 12 / n AS part FROM t;
"""
HEAD = "script job.sql\nvar format = json\n"
FEED = 'feed t\n  {"k": "é", "n": 3}\n  {"k": "b", "n": 6}\n'
EXPECT = 'expect u\n  {"k": "b", "part": 2}\n  {"k": "é", "part": 4}\n'


@pytest.fixture
def run(tmp_path):
    def run(text, *flags, encoding="utf-8"):
        if text is not None:
            (tmp_path / "a.rsqltest").write_bytes(text.encode(encoding))
        return Command(tmp_path)("test", ".", *flags)

    (tmp_path / "job.sql").write_text(JOB)
    return run


def test_a_failure_shows_its_line_and_the_difference_and_later_cases_run(run):
    outcome = run(f"{HEAD}{FEED}case wrong\n{EXPECT.replace('4', '5')}case right\n{EXPECT}")
    assert outcome.status == 1
    assert outcome.out.splitlines() == [
        "FAILED   a.rsqltest: wrong",
        "    a.rsqltest:7: the rows of u differ: 1 missing (-), 1 unexpected (+), 1 as expected",
        '      - {"k": "é", "part": 5}',
        '      + {"k":"é","part":4}',
        "      look at: part",
        "passed   a.rsqltest: right",
        "1 failed, 1 passed",
    ]


def test_recording_changes_only_what_differs(run, tmp_path):
    before = f'\ufeff{HEAD}{FEED}{EXPECT}feed t\n  {{"n": 0}}\n  {{"n": 1}}\n# why\nexpect u\n  {{"k": "x"}}\n\nrejects'
    assert run(before.replace("\n", "\r\n")).status == 1
    assert run(None, "--record").out.endswith("1 recorded\n")
    after = (tmp_path / "a.rsqltest").read_bytes().decode()
    assert after.count("\n") == after.count("\r\n")
    assert after.replace("\r\n", "\n").startswith(before.partition('  {"k": "x"}')[0] + '  {"k":"é","part":4}\n')
    assert "division by zero" in after and '"x"' not in after
    assert run(None).out.endswith("1 passed\n")


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n  ", "\n").replace("expect", "EXPECT").rstrip(),
        lambda text: text.replace("\n  ", "\n\t").replace("\n", "  \n\n"),
    ],
)
def test_a_file_as_people_save_it(run, saved):
    assert run(saved(HEAD + FEED + EXPECT)).status == 0


def test_a_csv_file_is_fed_with_its_header(run, tmp_path):
    (tmp_path / "t.csv").write_bytes("\ufeffk,n\r\né,3\r\nb,6\r\n".encode())
    outcome = run(f"script job.sql\nvar format = csv\nfeed t from t.csv\n{EXPECT}")
    assert outcome.status == 0, outcome.out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FEED + EXPECT, ":1: a test needs a line such as: script"),
        (HEAD + FEED, "checks nothing"),
        (HEAD + "expcet u", ":3: unexpected expcet; did you mean expect?"),
        (HEAD + "clock 5 min", ":3: write it as: clock to TIME"),
        (HEAD + "clock by soon\nrejects", ":3: 'the length' must be a length of time"),
        (HEAD + "drain\n  {}", ":4: only rows are indented"),
        (HEAD + FEED + "set on-error = fail", ":6: set must stand before"),
        (HEAD + "set on-error = fail\nfeed t\n  {\nrejects", ":4: "),
        (HEAD + "feed tt\nrejects", ":3: the script has no table or topic tt; did you mean t?"),
        (HEAD + "feed t from absent\nrejects", ":3: cannot read absent"),
        (HEAD + "drain\nfeed t\nrejects", ":4: the input has ended"),
        (HEAD + "delete t\n  {}\nrejects", ":3: only a table of upserts"),
        (HEAD + "watermark to 2025-01-01\nrejects", ":3: no job reads a table by event time"),
        (HEAD + 'expect u\n  {"prat": 1}', ":3: there is no column prat; did you mean part?"),
        (HEAD + "expect u\n  {k: 1}", ":3: an expected row is no JSON"),
        (HEAD + 'feed t\n  {"n": 0}\nexpect u', "the rejects differ: 0 missing (-), 1 unexpected"),
        (HEAD + 'feed t\n  {"n": 0}\n' + EXPECT, "the rejects so far:\n      ! division by zero"),
        ("script job.sql\nrejects", "job.sql:2:"),
    ],
)
def test_faults_name_their_line(run, text, message):
    outcome = run(text)
    assert outcome.status == 1 and message in outcome.out, outcome.out


def test_no_tests_is_a_fault_and_so_is_another_encoding(run):
    assert (outcome := run(None)).status == 1 and "holds no test file" in outcome.err
    assert "is not UTF-8" in run(HEAD + EXPECT, encoding="utf-16").out
