"""A lenient tokenizer for SQL that is still being typed, in which an open quote or comment is no error."""

import re
from itertools import pairwise

KEYWORDS = frozenset(
    """ADD ALL ALTER AND ANTI AS ASC BEGIN BETWEEN BY CANCEL CASE CAST CHANGES COLUMN COMMENT CONFIRM CONSTRAINT
    CREATE CROSS CUBE CURRENT DELETE DESC DESCRIBE DESCRIPTOR DISTINCT DRAIN DROP EARLIEST ELSE EMIT END ENFORCED
    EXCEPT EXECUTE EXISTS EXPIRED EXPLAIN FALSE FETCH FILTER FOLLOWING FOR FROM FULL FUNCTION FUNCTIONS GROUP
    GROUPING GROUPS HAVING IF IN INNER INSERT INTERSECT INTERVAL INTO IS JOB JOBS JOIN KEY LATERAL LEFT LIKE LIMIT
    MATERIALIZED METADATA MODIFY NATURAL NOT NULL NULLS OF OFFSET ON OR ORDER OUTER OVER PARTITION PRECEDING PRIMARY
    PROPERTIES QUALIFY QUERIES QUERY RANGE REJECTS RENAME REPLACE REPLAY RESET RESUME REWIND RIGHT ROLLUP ROWS
    SELECT SEMI SET SETS SHOW SKIP STATEMENT STOP SYSTEM_TIME TABLE TABLES TEMPORARY THEN TO TOPIC TOPICS TRUE
    UNBOUNDED UNION UNNEST UPDATE USING VALUES VIEW VIEWS VIRTUAL WATERMARK WHEN WHERE WINDOW WITH""".split()  # noqa: SIM905
)
TYPES = frozenset(
    """ARRAY BIGINT BOOLEAN BYTES CHAR DATE DAY DECIMAL DOUBLE FLOAT HOUR INT MAP MINUTE MONTH ROW SECOND SMALLINT
    STRING TIME TIMESTAMP TIMESTAMP_LTZ TINYINT VARCHAR YEAR""".split()  # noqa: SIM905
)

TOKEN = re.compile(
    r"""(?P<comment>--[^\n]*|/\*.*?\*/)|(?P<string>(?:'[^']*')+)|(?P<quoted>(?:`[^`]*`)+|(?:"[^"]*")+)"""
    r"""|(?P<unclosed>(?:['"`]|/\*).*)|(?P<number>\d+(?:\.\d+)?\b)|(?P<word>\w[\w$]*)|(?P<symbol>\S)""",
    re.DOTALL,
)
_PLAIN_COMMANDS = ("help", "exit", "quit")


def tokens_of(text: str) -> list[re.Match[str]]:
    return [token for token in TOKEN.finditer(text) if token.lastgroup != "comment"]


def as_command(text: str) -> str | None:
    """The shell's own command in the text, without its backslash; None for SQL."""
    text = text.strip().rstrip(";").rstrip()
    if text.startswith("\\"):
        return text[1:]
    return text if text.split(" ")[0].lower() in _PLAIN_COMMANDS else None


def is_complete(text: str) -> bool:
    """Whether the input can run. SQL must end in a semicolon, outside any statement set."""
    words = [token[0].upper() for token in tokens_of(text)]
    if not words or as_command(text) is not None:
        return True
    in_set = False
    for pair in pairwise(words):
        in_set = pair == ("STATEMENT", "SET") or (in_set and pair != (";", "END"))
    return words[-1] == ";" and not in_set


def sql_name(name: str) -> str:
    """Quoted where it has to be."""
    is_plain = name.isidentifier() and name.upper() not in KEYWORDS
    return name if is_plain else f"`{name.replace('`', '``')}`"
