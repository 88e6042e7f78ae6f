"""Printing results and progress to a terminal or a pipe."""
