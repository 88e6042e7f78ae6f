"""A seeded fuzzer for the CSV kernel, against the dialect's regular expressions."""

import random
import re

import pytest

from rsqldb_engine.formats.csv.dialect import Dialect
from rsqldb_engine.formats.csv.splitting import ESCAPED, NULL, UNSOUND, split_rows
from rsqldb_engine.formats.text.spans import Spans
from rsqldb_storage.common.values import Values


def expected(row, dialect):
    """The number of cells, and the first three."""
    separator, cell, _ = dialect.patterns()
    row = row.rstrip("\r\n") + dialect.separator
    if not re.fullmatch(f"(?:{cell}{separator})*", row):
        return UNSOUND, None
    texts, has_surplus = [], False
    for text in re.findall(f"({cell}){separator}", row):
        is_quoted = bool(dialect.quote) and text.lstrip(" ").startswith(dialect.quote)
        text = text.strip(" ") if is_quoted or dialect.padded else text
        text = text[1:-1].replace(dialect.quote * 2, dialect.quote) if is_quoted else text
        has_surplus |= len(texts) >= 3 and bool(text.strip(' \t\r\n"'))
        texts.append(None if text in ("", dialect.null) and (dialect.quotes_all or not is_quoted) else text)
    return len(texts) if has_surplus else min(len(texts), 3), [*texts, None, None][:3]


@pytest.mark.parametrize(
    "options",
    [{}, {"separator": " "}, {"quote": ""}, {"padded": True, "separator": "\t"}, {"quotes_all": True, "null": "xx"}],
    ids=str,
)
def test_random_rows(options):
    rng, dialect = random.Random(0), Dialect(("a", "b", "c"), **options)
    pieces = [dialect.separator] * 4 + ['"', '"', '""', " ", "x", "x", "é", "\r", "\n", "y" * 40]
    rows = ["".join(rng.choices(pieces, k=rng.randrange(12))) for _ in range(5000)]
    values = Values.from_list(rows)
    cells = split_rows(values.data, Spans.of(values), dialect, [0, 1, 2])

    def text(place, row):
        found = bytes(values.data[cells.spans[place].starts[row] : cells.spans[place].ends[row]]).decode()
        kind = cells.kinds[place][row]
        return None if kind == NULL else found.replace('""', '"') if kind == ESCAPED else found

    for number, row in enumerate(rows):
        count = cells.counts[number]
        assert (count, None if count == UNSOUND else [text(n, number) for n in range(3)]) == expected(row, dialect), row
