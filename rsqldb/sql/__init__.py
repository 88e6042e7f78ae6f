"""The SQL compiler: parser, binder, optimizer and lowering. `planner.py` leads a query through them."""
