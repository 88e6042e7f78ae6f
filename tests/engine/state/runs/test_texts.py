import polars as pl
import pytest

from rsqldb_engine.state.runs.texts import unpinned


def held_bytes(texts):
    return sum(buffer.size for buffer in texts.to_arrow(compat_level=pl.CompatLevel.newest()).buffers()[2:])


@pytest.mark.parametrize("dtype", [pl.String, pl.Binary])
def test_a_few_rows_let_go_of_their_batchs_texts(dtype):
    texts = pl.Series("a text", [f"é{n}" * 9 if n % 3 else None for n in range(50_000)]).cast(dtype)
    few = pl.DataFrame([texts, pl.Series("n", range(len(texts)))]).slice(3, 6)
    assert held_bytes(few["a text"]) > 500_000
    copy = unpinned(few)
    assert (copy.schema, copy.rows()) == (few.schema, few.rows())
    assert held_bytes(copy["a text"]) < 200
    assert unpinned(copy) is copy
