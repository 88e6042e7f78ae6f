"""JSON, read and written on whole columns.

The readers of Polars and Arrow fail a whole batch for one bad line, and cannot tell a quoted number or a name in
another letter case from NULL. So decoding takes two steps of its own, each over all messages:

1. `members` checks each message, and finds the bytes of each wanted value.
2. `columns` converts those bytes to the declared types.

In both, the compiled scanner takes what is usual. Array operations (`grammar`, `text`) take the rest, or all of it
where nothing was compiled, with the same results.
"""
