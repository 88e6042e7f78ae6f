"""`\\help` has an answer for every statement and every kind of window."""

import pytest

from rsqldb_cli.shell.help import explain

STATEMENTS = """alter begin cancel create delete describe drop execute explain insert refresh replay reset resume rewind
select set show stop truncate update use with"""


class NoFunctions:
    def functions(self):
        return []


@pytest.mark.parametrize("word", [*STATEMENTS.split(), "tumble", "hop", "cumulate", "session", "watermark", "join"])
def test_help_shows_the_syntax_of(word):
    assert word.upper() in explain(word.upper(), NoFunctions())
