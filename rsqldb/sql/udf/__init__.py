"""User-defined Python functions.

A plan holds only their declarations; `linking` puts the code in just before it runs.
"""
