"""The decoders and encoders of the formats that have a schema, from the table or from a registry."""
