import polars as pl

from rsqldb_engine.connectors.console import PrintSink
from rsqldb_engine.core.step import Step
from rsqldb_engine.formats.protocols import EncodeOptions


def test_each_change_is_printed_on_one_line(capsys):
    frame = pl.DataFrame({"k": [1, 1], "_op": ["a\n\x1b", None], "_weight": [1, -1]})
    sink = PrintSink(
        EncodeOptions({"k": pl.Int64(), "_op": pl.String()}, {"print-identifier": "out"}, updating=True, key=("k",))
    )
    sink.write(sink.encode(frame, Step(1, 0)), 1)
    assert capsys.readouterr().out == "out> -U[1, null]\nout> +U[1, a\\n\\x1b]\n"
