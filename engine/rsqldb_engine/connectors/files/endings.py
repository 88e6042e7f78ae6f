"""Infers a file's format and compression from the ending of its name."""

from collections.abc import Mapping
from pathlib import PurePosixPath

_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_FORMATS = {".csv": "csv", ".tsv": "csv", ".parquet": "parquet"} | dict.fromkeys((".json", ".jsonl", ".ndjson"), "json")


def compression_of(path: str) -> str | None:
    return _COMPRESSIONS.get(PurePosixPath(path).suffix.lower())


def data_ending(path: str) -> str:
    """The ending before that of the compression: `.csv` for `orders.CSV.gz`."""
    name = PurePosixPath(path)
    return PurePosixPath(name.stem if compression_of(path) else name).suffix.lower()


def format_of(path: str) -> str | None:
    return _FORMATS.get(data_ending(path))


def implied_options(options: Mapping[str, str]) -> dict[str, str]:
    """The options that the path's ending gives to a table that has no format."""
    name = format_of(options.get("path", ""))
    return {"format": name} if name and name != "json" and "format" not in options else {}
