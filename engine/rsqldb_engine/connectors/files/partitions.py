"""Partition folders as Hive names them: the rows under `dt=2025-01-02/` have that value in their column `dt`."""

import glob
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import takewhile
from urllib.parse import quote, unquote

import polars as pl

from rsqldb_engine.core.batch import TIMESTAMP
from rsqldb_engine.formats.cells import read_cells
from rsqldb_engine.formats.json.writer import plain_text
from rsqldb_engine.formats.parsed import RowErrors
from rsqldb_engine.formats.protocols import Field, FormatError
from rsqldb_engine.formats.text.value_format import ValueFormat

KEYS_OPTION = "partition.keys"
NULL_OPTION = "partition.default-name"
MAX_NAME_BYTES = 255

_HIVE_NULL, _FLINK_NULL = "__HIVE_DEFAULT_PARTITION__", "__DEFAULT_PARTITION__"


def partition_keys(options: Mapping[str, str], columns: Collection[str]) -> tuple[str, ...]:
    """The columns of `PARTITIONED BY`, spelled as they are declared."""
    if KEYS_OPTION not in options:
        return ()
    declared = {name.casefold(): name for name in columns}
    written = [name.strip() for name in options[KEYS_OPTION].split(",")]
    if unknown := [name for name in written if name.casefold() not in declared]:
        raise FormatError(f"The table is partitioned by {unknown[0]}, which is none of its physical columns.")
    keys = tuple(dict.fromkeys(name if name in columns else declared[name.casefold()] for name in written))
    if len(keys) == len(columns):
        raise FormatError("A table cannot be partitioned by all of its columns, since its files would hold nothing.")
    return keys


def partition_values(name: str, path: str, options: Mapping[str, str]) -> dict[str, str | None]:
    """The columns and values in the folders of a file of the table at `path`.

    Of the folders that the path itself spells out, only the last count: those above may have `=` for any reason.
    """
    folders = name.split("/")[:-1]
    spelled_out = min(len(list(takewhile(lambda part: not glob.has_magic(part), path.split("/")))), len(folders))
    first = spelled_out - len(list(takewhile(lambda folder: "=" in folder, reversed(folders[:spelled_out]))))
    nulls = (_HIVE_NULL, _FLINK_NULL, options.get(NULL_OPTION))
    pairs = (folder.split("=", 1) for folder in folders[first:] if "=" in folder[1:])
    return {unquote(key): None if value in nulls else unquote(value) for key, value in pairs}


def partition_column(
    texts: Sequence[str | None], field: Field, value_format: ValueFormat
) -> tuple[pl.Series, RowErrors]:
    """Folders' values as a column. Outside a text column, `NULL` and nothing at all are further spellings of NULL."""
    if field.dtype != pl.String:
        texts = [None if text in ("", "NULL", "null") else text for text in texts]
    column, errors = read_cells(pl.Series(texts, dtype=pl.String), field.dtype, value_format, field.name)
    return column.alias(field.column), errors


def folder_names(frame: pl.DataFrame, keys: Sequence[str], options: Mapping[str, str]) -> pl.Series:
    """For each row, its folders below the table's path. Null where a folder's name would be too long."""
    null = quote(options.get(NULL_OPTION, _HIVE_NULL), safe="")
    return pl.select(pl.concat_str(list(_folder_levels(frame, keys, null)), separator="/")).to_series()


def _folder_levels(frame: pl.DataFrame, keys: Sequence[str], null: str) -> Iterator[pl.Expr]:
    for key in keys:
        column = frame.get_column(key)
        text = plain_text(pl.first(), column.dtype, None)
        texts = column.to_frame().select(text.str.strip_suffix(".000") if column.dtype == TIMESTAMP else text)[:, 0]
        prefix = quote(key, safe="").replace(".", "%2E").replace("~", "%7E") + "="
        names = {value: prefix + _escaped(value, null) for value in texts.drop_nulls().unique()}
        level = pl.lit(texts).replace(names).fill_null(prefix + null)
        yield pl.when(level.str.len_bytes() <= MAX_NAME_BYTES).then(level)


def _escaped(value: str, null: str) -> str:
    """Text that reads like the name for NULL has its first character escaped."""
    escaped = quote(value, safe="")
    return f"%{ord(value[0]):02X}{escaped[1:]}" if value and escaped in (null, _HIVE_NULL, _FLINK_NULL) else escaped
