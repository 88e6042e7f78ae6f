"""The rows of a query, on their way to whoever asked."""
