"""Avro's binary encoding, one record a message.

Avro libraries read files or single records: a loop over messages, or a whole batch that fails for one bad message.
Here all the messages of a batch advance through the schema together, a field at a time.
"""

SCHEMA_OPTIONS = ("avro.schema", "avro-confluent.schema")
ID_OPTION = "avro-confluent.schema-id"
