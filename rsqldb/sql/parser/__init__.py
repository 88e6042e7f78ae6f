"""The parser: it turns a script's text into statements, and a query's text into a syntax tree."""
