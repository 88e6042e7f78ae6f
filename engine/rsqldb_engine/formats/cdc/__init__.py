"""Change data capture: the JSON events of Debezium, Canal and Maxwell.

Each format finds the rows before and after a change. `events` turns those into the rows that a table adds and deletes.
"""
