"""JSON, read and written on whole columns.

The readers of Polars and Arrow fail a whole batch for one bad line, and cannot tell a quoted number or a name in
another letter case from NULL. So decoding takes two steps of its own, each in array operations over all messages:

1. Find the bytes of each wanted value. `layout` does that quickly for objects whose members come in the usual
   order, and `grammar` for all the rest. Both check the whole message, and they find the same bytes.
2. `columns` has Polars convert those bytes to the declared types.
"""
