"""What `\\help` says."""

from rsqldb.common.errors import near_miss
from rsqldb_cli.shell.names import Names
from rsqldb_storage.errors import Error

COMMANDS = {
    "\\help [WORD]": "Explain a statement or a function.",
    "\\peek TOPIC|FILE": "Show some of a topic or a file, and propose its CREATE TABLE.",
    "\\run FILE [NAME=VALUE]...": "Run a script, with values for its ${NAME}.",
    "\\format table|jsonl|csv": "Choose how rows are printed.",
    "\\changelog on|off": "Print each change of a query, in place of its result or live table.",
    "\\quit": "Leave. So does Ctrl-D.",
}

OUTLINES = {
    "select": """SELECT ... FROM ...;                  answers for the data so far
SELECT ... FROM ... EMIT CHANGES;     keeps its answer current until Ctrl-C""",
    "insert": """INSERT INTO table VALUES (...), ...;  writes these rows
INSERT INTO table SELECT ...;         starts a job in the background""",
    "create": """CREATE TABLE name (column TYPE, ..., [PRIMARY KEY (column)], [WATERMARK FOR column AS ...])
    [WITH ('topic' = '...', 'format' = 'json')];
CREATE TABLE name AS SELECT ...;
CREATE [MATERIALIZED] VIEW name AS SELECT ...;
CREATE TOPIC name [WITH ('shards' = '4')];""",
    "alter": """ALTER TABLE name ADD column TYPE | DROP column | RENAME TO name | SET ('option' = '...');
ALTER TOPIC name SET ('option' = '...');""",
    "drop": "DROP TABLE | VIEW | TOPIC | JOB | FUNCTION [IF EXISTS] name;",
    "show": """SHOW TABLES | VIEWS | FUNCTIONS | TOPICS | GROUPS | JOBS | QUERIES [LIKE 'pattern'];
SHOW CREATE TABLE name;""",
    "cancel": "SHOW QUERIES;\nCANCEL QUERY id;",
    "describe": "DESCRIBE table;\nDESCRIBE TOPIC name;",
    "explain": """EXPLAIN SELECT ...;                   shows the plan
EXPLAIN JOB name;                     shows where a job's rows stop, and why""",
    "jobs": """SHOW JOBS;
EXPLAIN JOB name;
STOP JOB name [WITH DRAIN];
RESUME JOB name;
ALTER JOB name SET ('parallelism' = n);
REWIND JOB name TO EARLIEST | OFFSET n | TIMESTAMP 'time' [CONFIRM];
REPLAY REJECTS FOR JOB name;
DELETE REJECTS FOR JOB name;
DROP JOB name;
SELECT * FROM sys.rejects;""",
    "set": "SET;                                  lists the settings\nSET 'key' = 'value';\nRESET ['key'];",
}

_KEYS = """SQL may span lines, and runs when Enter follows its semicolon. Alt-Enter runs it without one.
Tab completes. Up and Ctrl-R find earlier input. Ctrl-C ends a query or clears the input."""


def explain(word: str, names: Names) -> str:
    if not word:
        commands = "\n".join(f"  {usage:<28}{meaning}" for usage, meaning in COMMANDS.items())
        return f"{_KEYS}\n\n{commands}\n\n\\help knows {', '.join(OUTLINES)} and each function.\n"
    functions = {name.lower(): f"{signature}\n  {description}" for name, signature, description in names.functions()}
    known = functions | OUTLINES
    if (word := word.lower().split()[0]) not in known:
        raise Error(f"there is no help on {word}{near_miss(word, known)}")
    return f"{known[word]}\n"
