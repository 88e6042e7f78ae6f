"""The functional API. `rsqldb_engine` exports its public names."""
