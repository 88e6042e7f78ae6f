"""USE, CREATE CATALOG and CREATE DATABASE, which are accepted where they can change no result."""

from rsqldb.common.errors import SqlError
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.sql.parser import statements as s


def prepare(prepared: PreparedScript, statement: s.Namespace) -> None:
    name = statement.name.text.casefold()
    for key, value in statement.options:
        if statement.words == "CREATE CATALOG" and key.text == "type" and value.text != "generic_in_memory":
            reason = f"a catalog of type '{value.text}' is not supported; declare its tables with CREATE TABLE"
            raise SqlError(reason, value.start)
    if name.rpartition(".")[2] == "sys":
        reason = f"{statement.words} sys is not supported; name a system table in full, as in sys.jobs"
        raise SqlError(reason, statement.name.start)
    prepared.note(f"{statement.words} {name} has no effect: all tables share one namespace")
