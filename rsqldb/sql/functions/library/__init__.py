"""The built-in functions. Importing a module registers its functions; its docstring heads them in the reference."""

from rsqldb.sql.functions.library import (
    arithmetic,
    arrays,
    casts,
    comparison,
    conditions,
    encodings,
    json,
    maps,
    mathematics,
    patterns,
    planning,
    postgres,
    sketches,
    strings,
    time_text,
    timestamps,
)

CHAPTERS = (
    comparison,
    conditions,
    casts,
    arithmetic,
    mathematics,
    strings,
    patterns,
    encodings,
    timestamps,
    time_text,
    json,
    arrays,
    maps,
    postgres,
    planning,
    sketches,
)
