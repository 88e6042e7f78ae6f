"""What `\\help` says."""

import textwrap

from rsqldb.common.errors import near_miss
from rsqldb_cli.shell.names import Names
from rsqldb_storage.errors import Error

COMMANDS = {
    "\\help [WORD]": "Explain a statement, a kind of window or join, or a function.",
    "\\peek TOPIC|FILE": "Show some of a topic or a file, and propose its CREATE TABLE.",
    "\\run FILE [NAME=VALUE]...": "Run a script, with values for its ${NAME}.",
    "\\format table|jsonl|csv": "Choose how rows are printed.",
    "\\changelog on|off": "Print each change of a query, in place of its result or live table.",
    "\\quit": "Quit the shell, as Ctrl-D does.",
}

OUTLINES = {
    "select": """SELECT ... FROM ...;                  gives the result for the data so far
SELECT ... FROM ... EMIT CHANGES;     keeps the result up to date until Ctrl-C
[WITH name AS (query)] SELECT ... FROM table | 'file' [WHERE ...] [GROUP BY ...] [HAVING ...] [QUALIFY ...]
    [ORDER BY ...] [LIMIT n];
See also \\help joins, windows, over and match_recognize.""",
    "joins": """a [LEFT | RIGHT | FULL | SEMI | ANTI] JOIN b ON ...          keeps both sides, and updates its result
a JOIN b ON ... AND b.ts BETWEEN a.ts AND a.ts + INTERVAL '5' MINUTE    an interval join: frees old rows
a JOIN b FOR SYSTEM_TIME AS OF a.ts | PROCTIME() ON ...      a temporal join: b's version at that time
a ASOF [LEFT] JOIN b ON a.k = b.k AND a.ts >= b.ts           the nearest row of b
a CROSS JOIN UNNEST(a.items) AS i (item)                     a row for each element""",
    "windows": """SELECT window_start, COUNT(*) FROM TABLE(TUMBLE(TABLE t, DESCRIPTOR(ts), INTERVAL '1' MINUTE))
GROUP BY window_start, window_end;

TUMBLE(TABLE t, DESCRIPTOR(ts), size)                      windows that follow each other
HOP(TABLE t, DESCRIPTOR(ts), slide, size)                  overlapping windows; one starts every slide
CUMULATE(TABLE t, DESCRIPTOR(ts), step, size)              windows that share a start, and grow by step
SESSION(TABLE t [PARTITION BY keys], DESCRIPTOR(ts), gap)  a window ends after a gap with no rows

Each adds window_start, window_end and window_time. GROUP BY TUMBLE(ts, size) also works, with TUMBLE_START(ts, size)
and TUMBLE_END(ts, size), and likewise for the others. A job writes a window when the watermark reaches its end.""",
    "watermark": """CREATE TABLE t (ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '5' SECOND);
This makes ts the event time, and lets rows come 5 seconds out of order. A row whose window has closed is late, and
goes to sys.rejects. With no WATERMARK, no row is late, and a job updates windows that it has written.""",
    "over": """function OVER ([PARTITION BY keys] [ORDER BY keys] [ROWS | RANGE BETWEEN bound AND bound])
The function is an aggregate, ROW_NUMBER, RANK, DENSE_RANK, PERCENT_RANK, CUME_DIST, NTILE, LAG, LEAD or NTH_VALUE.
SELECT * FROM t QUALIFY ROW_NUMBER() OVER (PARTITION BY k ORDER BY v DESC) <= 3;      the top 3 of each key""",
    "match_recognize": """SELECT * FROM t MATCH_RECOGNIZE (
    PARTITION BY k ORDER BY ts MEASURES A.ts AS began, LAST(B.v) AS peak
    PATTERN (A B+ C) DEFINE B AS v > PREV(v), C AS v < PREV(v)
);""",
    "insert": """INSERT INTO table VALUES (...), ...;  writes these rows
INSERT INTO table SELECT ...;         starts a job in the background""",
    "execute": """EXECUTE STATEMENT SET BEGIN INSERT ...; INSERT ...; END;      one job with several outputs
BEGIN STATEMENT SET; INSERT ...; INSERT ...; END;             the same""",
    "update": "UPDATE table SET column = value, ... [WHERE ...];      the table needs a primary key",
    "delete": """DELETE FROM table [WHERE ...];        the table needs a primary key
DELETE REJECTS FOR JOB name;""",
    "truncate": "TRUNCATE [TABLE] table;               deletes all its rows",
    "create": """CREATE TABLE name (column TYPE, ..., [PRIMARY KEY (column)], [WATERMARK FOR column AS ...])
    [WITH ('topic' = '...', 'format' = 'json')];
CREATE TABLE name AS SELECT ...;
CREATE [OR REPLACE] [MATERIALIZED] VIEW name AS SELECT ...;
CREATE INDEX [name] ON view (column, ...);
CREATE FUNCTION name AS 'module.function' LANGUAGE PYTHON;
CREATE TOPIC name [WITH ('shards' = '4')];""",
    "alter": """ALTER TABLE name ADD column TYPE | MODIFY column TYPE | DROP column | RENAME TO name;
ALTER TABLE name SET ('option' = '...');
ALTER MATERIALIZED VIEW name RENAME TO name;
ALTER TOPIC name SET ('option' = '...');
ALTER JOB name SET ('parallelism' = n);""",
    "refresh": "REFRESH MATERIALIZED VIEW name;       computes the view again from its input",
    "drop": """DROP TABLE | VIEW | MATERIALIZED VIEW [IF EXISTS] name [CASCADE];
DROP TOPIC | JOB | FUNCTION | INDEX [IF EXISTS] name;""",
    "show": """SHOW TABLES | VIEWS | FUNCTIONS | TOPICS | GROUPS | JOBS | QUERIES [LIKE 'pattern'];
SHOW CREATE TABLE | VIEW | MATERIALIZED VIEW name;""",
    "cancel": "SHOW QUERIES;\nCANCEL QUERY id;",
    "describe": "DESCRIBE table;\nDESCRIBE TOPIC name;",
    "explain": """EXPLAIN SELECT ...;                   shows the plan
EXPLAIN JOB name;                     shows where a job's rows stop, and why""",
    "jobs": """SHOW JOBS;
EXPLAIN JOB name;
STOP JOB name [WITH DRAIN];
RESUME JOB name [SKIP EXPIRED];
ALTER JOB name SET ('parallelism' = n);
REWIND JOB name TO EARLIEST | OFFSET n | TIMESTAMP 'time' [CONFIRM];
REPLAY REJECTS FOR JOB name;
DELETE REJECTS FOR JOB name;
DROP JOB name;
SELECT * FROM sys.rejects;""",
    "set": "SET;                                  lists the settings\nSET 'key' = 'value';\nRESET ['key'];",
    "use": """USE [CATALOG] name;
CREATE CATALOG | DATABASE name;
These are accepted so that Flink scripts run. All tables share one namespace.""",
}

_OTHER_WORDS = {
    "select": "with values emit",
    "joins": "join asof unnest",
    "windows": "window tumble hop cumulate session tumble_start tumble_end hop_start hop_end session_start session_end",
    "over": "qualify row_number rank dense_rank lag lead",
    "execute": "begin end statement",
    "create": "table view materialized topic index function",
    "describe": "desc",
    "jobs": "job stop resume rewind replay rejects",
    "set": "reset",
}
"""The further words that lead to an outline."""

_KEYS = """SQL may span lines, and runs when Enter follows its semicolon. Alt-Enter runs it without one.
Tab completes. Up and Ctrl-R find earlier input. Ctrl-C ends a query or clears the input."""


def explain(word: str, names: Names) -> str:
    if not word:
        commands = "\n".join(f"  {usage:<28}{meaning}" for usage, meaning in COMMANDS.items())
        topics = textwrap.fill(f"\\help knows {', '.join(OUTLINES)} and each scalar function.", 110)
        return f"{_KEYS}\n\n{commands}\n\n{topics}\n"
    functions = {name.lower(): f"{signature}\n  {description}" for name, signature, description in names.functions()}
    other_words = {other: OUTLINES[topic] for topic, others in _OTHER_WORDS.items() for other in others.split()}
    known = other_words | functions | OUTLINES
    if (word := word.lower().split()[0]) not in known:
        raise Error(f"there is no help on {word}{near_miss(word, known)}")
    return f"{known[word]}\n"
