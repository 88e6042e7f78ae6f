"""Shows a query that never ends as a table that is redrawn in place."""

import threading
from dataclasses import replace

import polars as pl
from prompt_toolkit.application import Application, get_app
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.layout import FormattedTextControl, Layout, Window
from prompt_toolkit.patch_stdout import patch_stdout

from rsqldb.common.types import STRING
from rsqldb.results.stream import ResultStream
from rsqldb_cli.output.tables import table_lines
from rsqldb_engine.core.ordering import sort
from rsqldb_engine.jobs.handle import counted

_REDRAW_INTERVAL_S = 0.2
_LINES_AROUND_ROWS = 5
_MAX_SCREEN_ROWS = 1000


def watch(result_stream: ResultStream) -> None:
    """Until Ctrl-C, or the query's end. The last table stays on the screen."""
    rows = _Rows(result_stream)
    keys = KeyBindings()
    for key in ("c-c", "q", "<sigint>"):
        keys.add(key)(lambda event: _leave())
    window = Window(FormattedTextControl(lambda: _screen(rows), show_cursor=False), dont_extend_height=True)
    app: Application[None] = Application(Layout(window), key_bindings=keys, refresh_interval=_REDRAW_INTERVAL_S)
    app.after_render += lambda _: _leave() if rows.ended else None
    reader = threading.Thread(target=rows.read, daemon=True)
    reader.start()
    try:
        with patch_stdout():
            app.run()
    finally:
        error = rows.fault
        result_stream.close()
    if error:
        raise error


def _leave() -> None:
    if not (app := get_app()).is_done:
        app.exit()


class _Rows:
    """The result so far. Of one that only grows, just the rows that can come on the screen are kept."""

    def __init__(self, result_stream: ResultStream) -> None:
        self.shape = result_stream.shape
        self.ended = False
        self.fault: Exception | None = None
        self._feed = result_stream
        self._frames: list[pl.DataFrame] = []
        self._count = 0
        self._lock = threading.Lock()

    def read(self) -> None:
        try:
            for frame in self._feed.frames if self.shape.updating else self._feed.appended():
                with self._lock:
                    self._count += frame.height
                    self._frames.append(frame if self.shape.updating else self._showable(frame))
        except Exception as error:
            self.fault = error
        self.ended = True

    def visible(self, room: int) -> tuple[list[pl.DataFrame], int]:
        """The first rows by ORDER BY, or else those that changed last; and how many there are in all."""
        with self._lock:
            if not self._frames:
                return [], 0
            self._frames = [rows := self._merged()]
            count = rows.height if self.shape.updating else self._count
        if self.shape.order:
            rows = sort(rows, self.shape.order).head(room)
        else:
            rows = rows.tail(room)
            if self.shape.updating and self.shape.key:  # So that a row keeps its place when it changes.
                rows = rows[rows.select(pl.arg_sort_by([pl.lit(rows[name]) for name in self.shape.key])).to_series()]
        return [pl.DataFrame([rows[name] for name in self.shape.columns])] * bool(rows.height), count

    def _showable(self, rows: pl.DataFrame) -> pl.DataFrame:
        order = self.shape.order
        return sort(rows, order).head(_MAX_SCREEN_ROWS) if order else rows.tail(_MAX_SCREEN_ROWS)

    def _merged(self) -> pl.DataFrame:
        first = self._frames[0]
        if not self.shape.updating:
            return self._showable(pl.concat(self._frames)).rechunk()
        with_weights = replace(self.shape, columns=dict.fromkeys(first.columns, STRING), order=())
        return pl.concat([first.clear(), *ResultStream(with_weights, self._frames).result()])


def _screen(rows: _Rows) -> StyleAndTextTuples:
    app = get_app()
    size = app.output.get_size()
    frames, count = rows.visible(max(size.rows - _LINES_AROUND_ROWS, 1))
    *pieces, _ = table_lines(rows.shape.columns, iter(frames), rows.shape.zone, endless=True)
    table = "".join(f"{line[: size.columns]}\n" for line in b"".join(pieces).decode().split("\n")[:-1])
    shown = sum(frame.height for frame in frames)
    words = f"{shown:,} of " * (shown < count) + counted(count, "row")
    return [("", table), ("", f"({words})") if app.is_done else ("reverse", f" {words} so far; Ctrl-C ends the query ")]
