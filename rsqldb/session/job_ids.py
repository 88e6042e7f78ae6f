"""The ids that the Java RSQLDB gives a script's statements."""

import hashlib
from collections.abc import Sequence

from rsqldb.common import option_types
from rsqldb.common.errors import SqlText
from rsqldb.common.redaction import hide_secrets
from rsqldb.sql.parser import statements as s
from rsqldb.sql.parser.lexer import fingerprint

_LONGEST_ID = 150


def ids_of(job_id: str | None, statements: Sequence[s.Statement], select_jobs: bool) -> dict[int, str]:
    """By the statement's place. With no `job_id`, only a SELECT that is to be a job needs one."""
    if job_id:
        option_types.read("a job id", job_id, _id)
        return {at: job_id if len(statements) == 1 else f"{job_id}@{at}" for at in range(len(statements))}
    selects = {at: each for at, each in enumerate(statements) if select_jobs and isinstance(each.body, s.Select)}
    return {at: f"select_{statement_digest(each)}" for at, each in selects.items()}


def as_job(statement: s.Statement, job_id: str) -> s.Statement:
    """A SELECT fills a table of its own."""
    if not isinstance(statement.body, s.Select):
        return statement
    name = SqlText(f"{job_id.replace('.', '_')}_output", statement.text.start)
    creation = s.Creation(name, replace=False, temporary=False, if_absent=False, comment=None)
    return s.Statement(statement.text, s.CreateTable(creation, (), (), None, statement.body))


def statement_digest(statement: s.Statement) -> str:
    return hashlib.sha256(fingerprint(hide_secrets(statement.text.text)).encode()).hexdigest()[:12]


def _id(text: str) -> str:
    if len(text) > _LONGEST_ID or not text.isprintable():
        raise ValueError(f"1 to {_LONGEST_ID} printable characters")
    return text
