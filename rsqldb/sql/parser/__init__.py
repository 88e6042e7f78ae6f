"""From the text of a script to its statements, and from the text of a query to its syntax tree."""
