"""COPY FROM STDIN and COPY TO STDOUT, in the text, CSV and binary formats."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl
import pyarrow as pa
import pyarrow.csv

from rsqldb.catalog import frames
from rsqldb.catalog.postgres.types import pg_type_of
from rsqldb.common import types
from rsqldb.common.errors import SqlText
from rsqldb.common.names import match_name
from rsqldb.common.types import SqlType, TypeKind
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.sql.functions import cast, compile_expressions
from rsqldb.sql.ir.relations import TableColumn
from rsqldb.sql.plan.graph import new_column
from rsqldb_engine.core.expressions import evaluate
from rsqldb_engine.core.step import REASON, Step
from rsqldb_server.protocols.common.connection import MalformedError
from rsqldb_server.protocols.postgres.codec import messages
from rsqldb_server.protocols.postgres.codec.messages import Reader
from rsqldb_server.protocols.postgres.codec.reading import read_value
from rsqldb_server.protocols.postgres.codec.rows import RowWriter, framed
from rsqldb_server.protocols.postgres.dialect.rendering import joined, template
from rsqldb_server.protocols.postgres.dialect.tokens import Token, Tokens, at, split, unescaped
from rsqldb_server.protocols.postgres.errors import INVALID_TEXT, SYNTAX_ERROR, PostgresError, unsupported
from rsqldb_server.protocols.postgres.session.client import PostgresClient
from rsqldb_server.protocols.postgres.session.portal import Portal, Statement

_BAD_FORMAT = "22P04"
_BINARY_HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
_ROWS = "copied rows"
"""The temporary table from which they are inserted."""
_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t"}
_READ_ONE_BY_ONE = (TypeKind.BYTES, TypeKind.ARRAY, TypeKind.INTERVAL, TypeKind.BOOLEAN)


@dataclass(frozen=True)
class Copy:
    """A COPY statement."""

    target: Token
    """A table's name, or a query in parentheses."""
    columns: Sequence[Token]
    is_input: bool
    format: str
    delimiter: str
    null: str
    quote: str
    has_header: bool

    @classmethod
    def of(cls, tokens: Tokens) -> "Copy":
        way = next((index for index, token in enumerate(tokens) if token.key in ("from", "to")), 0)
        names = [token for token in tokens[1:way] if token.is_name]
        if way < 2 or not (names or (tokens[1].key == "(" and tokens[way].key == "to")):
            raise PostgresError(SYNTAX_ERROR, "expected COPY, a table or a query, and FROM STDIN or TO STDOUT")
        if at(tokens, way + 1).key not in ("stdin", "stdout"):
            raise unsupported("COPY of a server's file or program", at(tokens, way + 1).start)
        options = _options([token for token in tokens[way + 2 :] if token.key not in ("with", "as")])
        form = options.get("format", "text").lower()
        quote = options.get("quote", '"')
        delimiter = options.get("delimiter", "," if form == "csv" else "\t")
        if form not in ("text", "csv", "binary") or options.get("escape", quote) != quote:
            raise unsupported(f"COPY in the format {form}, or with an ESCAPE other than its QUOTE,")
        if any(len(each.encode()) != 1 or each in "\r\n\\\0" for each in (delimiter, quote)) or delimiter == quote:
            raise PostgresError("22023", "the DELIMITER and the QUOTE of COPY are two different characters of ASCII")
        columns = [item[0] for item in split(tokens[way - 1].items, ",") if item] if names else []
        null = options.get("null", "" if form == "csv" else "\\N")
        has_header = options.get("header", "off").lower() not in ("false", "off", "0")
        target = names[-1] if names else tokens[1]
        return cls(target, columns, tokens[way].key == "from", form, delimiter, null, quote, has_header)


def _options(tokens: Tokens) -> dict[str, str]:
    """In parentheses with commas, or in the older form without."""
    if at(tokens, 0).key == "(":
        items = [item for item in split(tokens[0].items, ",") if item]
    else:
        items = [[token, *tokens[i + 1 : i + 2]] for i, token in enumerate(tokens) if token.kind != "string"]
        items = [item if at(item, 1).kind == "string" else item[:1] for item in items]
    options = {item[0].key: item[1].text if len(item) > 1 else "on" for item in items}
    for form in options.keys() & {"csv", "binary"}:
        options["format"] = form
        del options[form]
    for name in options.keys() - {"format", "delimiter", "null", "quote", "escape", "header", "freeze"}:
        raise unsupported(f"the option {name.upper()} of COPY")
    return options


def copy_out(client: PostgresClient, copy: Copy, portal: Portal) -> int:
    """Returns the number of rows."""
    columns = joined([[column] for column in copy.columns]) or template("*")
    query = copy.target.items or template("SELECT $1 FROM $2", columns, [copy.target])
    if at(query, 0).key not in ("select", "with", "values", "("):
        raise unsupported("COPY of anything but a table or a query", copy.target.start)
    client.start(portal, query)
    fields, is_binary, count = portal.fields or [], copy.format == "binary", 0
    writer, output = RowWriter(fields, [is_binary] * len(fields)), client.output
    output.write(messages.copy_response(b"H", len(fields), is_binary))
    head = _BINARY_HEADER
    if copy.has_header and not is_binary:
        output.write(_lines([pl.Series([field.name]) for field in fields], copy))
    output.flush()
    with client.running(portal):
        for frame in portal.read(None):
            if is_binary:
                output.write(messages.message(b"d", head) * bool(head) + writer.rows(frame, b"d"))
            else:
                output.write(_lines([pl.Series(cells).cast(pl.String) for cells in writer.cells(frame)], copy))
            count, head = count + frame.height, b""
            client.send_notices()
            output.flush()
    output.write(messages.message(b"d", head + b"\xff\xff") * is_binary + messages.COPY_DONE)
    return count


def _lines(columns: Sequence[pl.Series], copy: Copy) -> bytes:
    def written(text: pl.Expr) -> pl.Expr:
        if copy.format == "text":
            return text.str.replace_many({copy.delimiter: f"\\{copy.delimiter}"} | _ESCAPES)
        needs_quotes = text.str.contains_any([copy.delimiter, copy.quote, "\n", "\r"]) | text.is_in([copy.null, "\\."])
        quoted = copy.quote + text.str.replace_all(copy.quote, copy.quote * 2, literal=True) + copy.quote
        return pl.when(needs_quotes).then(quoted).otherwise(text)

    frame = pl.DataFrame([column.alias(f"c{number}") for number, column in enumerate(columns)])
    cells = [written(pl.col(name)).fill_null(copy.null) for name in frame.columns]
    lines = frame.select(pl.concat_str(cells, separator=copy.delimiter) + "\n").to_series().rechunk()
    return framed(b"d", lines.to_arrow(compat_level=pl.CompatLevel.oldest()).cast(pa.large_binary()))


class CopyIn:
    """Gathers the data of a COPY FROM STDIN. It is checked whole, so that a bad row keeps all from being inserted."""

    def __init__(self, client: PostgresClient, copy: Copy) -> None:
        client.check_may_write()
        self._client, self._copy = client, copy
        self._data = bytearray()
        table = PreparedScript(client.session).catalog.table(SqlText.of(copy.target.text))
        writable = {column.name: column for column in table.columns if column.type and not column.virtual}
        self._columns: list[TableColumn] = []
        for name in [token.text for token in copy.columns] or writable:
            if not (column := writable.get(match_name(name, writable) or "")):
                raise PostgresError("42703", f"{table.name} has no column {name} that can be written")
            if pg_type_of(_type(column)).name == "json":
                raise unsupported(f"COPY into a column of type {column.type}")
            self._columns.append(column)
        client.output.write(messages.copy_response(b"G", len(self._columns), copy.format == "binary"))
        client.output.flush()

    def add(self, data: bytes) -> None:
        self._data += data
        if len(self._data) > (limit := self._client.service.settings.max_body_bytes):
            raise PostgresError(
                "54000", f"one COPY may send at most {limit:,} bytes (max_body_bytes); send it in parts"
            )

    def finish(self) -> int:
        """Inserts the rows, and returns their number."""
        client, data = self._client, bytes(self._data)
        if self._copy.format == "binary":
            cells = _binary_cells(data, len(self._columns))
        else:
            cells = _text_cells(data, len(self._columns), self._copy)
        frame = pl.DataFrame(
            [self._converted(*pair).alias(f"c{n}") for n, pair in enumerate(zip(cells, self._columns, strict=True))]
        )
        if frame.height:
            names = joined([[Token("name", column.name)] for column in self._columns])
            insert = template(f"INSERT INTO $1 ($2) SELECT * FROM `{_ROWS}`", [self._copy.target], names)
            frames.register(client.session.temporary, _ROWS, frame)
            try:
                client.start(Portal(Statement(insert)))
            finally:
                del client.session.temporary[_ROWS]
        return frame.height

    def _converted(self, cells: pl.Series, column: TableColumn) -> pl.Series:
        type_, is_binary = _type(column), self._copy.format == "binary"
        if column.not_null and cells.has_nulls():
            raise PostgresError("23502", f"row {cells.is_null().arg_true()[0] + 1}: {column.name} cannot be NULL")
        if is_binary or type_.kind in _READ_ONE_BY_ONE:
            return _read_distinct(cells, column, is_binary)
        text = new_column(types.STRING, column.name)
        value = cast(text, type_, self._client.session.settings["table.local-time-zone"])
        result = evaluate(compile_expressions({"value": value}), cells.alias(text.name).to_frame(), Step(0, 0))
        if result.failed is not None and result.failures is not None:
            where = f"row {result.failed.arg_true()[0] + 1}, column {column.name}"
            raise PostgresError(INVALID_TEXT, f"{where}: {result.failures[REASON][0]}")
        return result.outputs.to_series()


def _type(column: TableColumn) -> SqlType:
    assert column.type is not None
    return column.type


def _read_distinct(cells: pl.Series, column: TableColumn, is_binary: bool) -> pl.Series:
    pg, distinct = pg_type_of(_type(column)), cells.cast(pl.Binary).drop_nulls().unique().sort()
    try:
        values = pl.Series([read_value(data, pg, is_binary) for data in distinct], dtype=_type(column).dtype)
    except (PostgresError, TypeError, OverflowError, RuntimeError, pl.exceptions.PolarsError) as error:
        raise PostgresError(INVALID_TEXT, f"column {column.name}: {str(error).splitlines()[0]}") from None
    if distinct.is_empty():
        return values.clear(len(cells))
    return values.gather(distinct.search_sorted(cells.cast(pl.Binary)).set(cells.is_null(), None))


def _binary_cells(data: bytes, count: int) -> list[pl.Series]:
    if not data.startswith(_BINARY_HEADER[:15]):
        raise PostgresError(_BAD_FORMAT, "the data does not start as binary COPY does")
    reader = Reader(data, 15)
    values: list[bytes | None] = []
    try:
        reader.take(reader.int32())
        while reader.at < len(data) and (given := reader.int16()) != 0xFFFF:
            if given != count:
                raise PostgresError(_BAD_FORMAT, f"row {len(values) // count + 1} has {given} values, not {count}")
            values += [reader.value() for _ in range(count)]
        reader.end()
    except MalformedError:
        raise PostgresError(_BAD_FORMAT, f"the data breaks off after row {len(values) // count}") from None
    return [pl.Series(values[number::count], dtype=pl.Binary) for number in range(count)]


def _text_cells(data: bytes, count: int, copy: Copy) -> list[pl.Series]:
    data = re.sub(rb"(?:\A|(?<=\n))\\\.\r?\n?\Z", b"", data) if b"\\." in data[-4:] else data
    names, is_csv = [f"c{number}" for number in range(count)], copy.format == "csv"
    if not data:
        return [pl.Series([], dtype=pl.String) for _ in names]
    if not is_csv and (escaped := b"\\" + copy.delimiter.encode()) in data:
        octal = b"\\%03o" % ord(copy.delimiter)
        data = re.sub(rb"(?s)\\.", lambda found: octal if found[0] == escaped else found[0], data)
    reading = pyarrow.csv.ReadOptions(column_names=names, skip_rows=copy.has_header, block_size=len(data) + 1)
    parsing = pyarrow.csv.ParseOptions(
        delimiter=copy.delimiter, quote_char=is_csv and copy.quote, newlines_in_values=is_csv, ignore_empty_lines=False
    )
    nulls = {"null_values": [copy.null], "strings_can_be_null": True, "quoted_strings_can_be_null": False}
    converting = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), **nulls)
    try:
        columns = pl.DataFrame(pyarrow.csv.read_csv(pa.py_buffer(data), reading, parsing, converting)).get_columns()
    except pa.ArrowInvalid as error:
        raise PostgresError(_BAD_FORMAT, f"the data of COPY cannot be read: {str(error)[:300]}") from None
    return columns if is_csv else [_unescaped(column) for column in columns]


def _unescaped(texts: pl.Series) -> pl.Series:
    escaped = texts.filter(texts.str.contains("\\", literal=True)).unique()
    return texts.replace(escaped, [unescaped(text) for text in escaped]) if len(escaped) else texts
