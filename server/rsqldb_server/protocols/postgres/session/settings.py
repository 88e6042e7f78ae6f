"""PostgreSQL's run-time parameters, which drivers SET and SHOW."""

import re
from collections.abc import Callable

from rsqldb.catalog.postgres.rows import SETTINGS
from rsqldb_server.protocols.postgres.errors import PostgresError, unsupported

_REPORTED = ("server_version", "server_encoding", "client_encoding", "DateStyle", "IntervalStyle", "TimeZone")
_REPORTED_NAMES = {name.lower(): name for name in (*_REPORTED, "integer_datetimes", "standard_conforming_strings")}
_REPORTED_NAMES |= {name: name for name in ("application_name", "session_authorization")}
_CHANGEABLE = {
    "application_name": "",
    "timezone": "UTC",
    "statement_timeout": "0",
    "default_transaction_read_only": "off",
    "transaction_read_only": "off",
    # These have no effect here.
    "extra_float_digits": "1",
    "client_min_messages": "notice",
    "lock_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    "synchronous_commit": "on",
    "work_mem": "4MB",
    "jit": "off",
}
_ACCEPTED = {
    "client_encoding": r"utf-?8|unicode|sql_ascii",
    "datestyle": r"iso\b.*",
    "search_path": r".*\bpublic\b.*",
    "transaction_isolation": r"read (un)?committed",
    "default_transaction_isolation": r"read (un)?committed",
}
"""The values that mean the same as a fixed setting's own."""
_DURATION = re.compile(r"(\d{1,12}) *(|ms|s|min|h)")
_UNITS_S = {"": 0.001, "ms": 0.001, "s": 1, "min": 60, "h": 3600}


class RuntimeParameters:
    """One session's values, by their names in lower case."""

    def __init__(self, user: str, process_id: int, report: Callable[[str, str], None]) -> None:
        """`report` tells the client of those that it keeps track of."""
        self.values = {name.lower(): value for name, value in SETTINGS.items()} | _CHANGEABLE
        self.values |= {"session_authorization": user, "backend_pid": str(process_id)}
        self.defaults = dict(self.values)
        self.statement_timeout_s = 0.0
        self._report = report
        for key, name in _REPORTED_NAMES.items():
            report(name, self.values[key])

    def set(self, name: str, value: str) -> None:
        if name not in _CHANGEABLE:
            if not re.fullmatch(_ACCEPTED.get(name, re.escape(self.values[name])), value.strip("'"), re.IGNORECASE):
                raise unsupported(f"{name} = {value}")
            return
        if name == "statement_timeout":
            if not (duration := _DURATION.fullmatch(value)):
                raise PostgresError("22023", f"'{value}' is not a duration, such as 500 or '5s'")
            self.statement_timeout_s = int(duration[1]) * _UNITS_S[duration[2]]
        if name.endswith("read_only"):
            value = "on" if value.lower() in ("on", "true", "yes", "1") else "off"
        self.values[name] = value
        if name in _REPORTED_NAMES:
            self._report(_REPORTED_NAMES[name], value)

    @property
    def is_read_only(self) -> bool:
        return "on" in (self.values["default_transaction_read_only"], self.values["transaction_read_only"])
