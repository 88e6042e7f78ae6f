"""JSON, read and written on whole columns.

The readers of Polars and Arrow fail a whole batch for one bad line, and cannot tell a quoted number or a name in
another letter case from NULL. So decoding takes two steps of its own, each a kernel over all messages:

1. `members` checks each message, and finds the bytes of each wanted value. `items` does so for arrays and maps.
2. `columns` converts those bytes to the declared types, through the kernels in `scalars`.
"""
