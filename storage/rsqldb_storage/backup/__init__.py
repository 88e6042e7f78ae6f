"""Consistent, incremental backups of a store that is in use. The server carries their entries over the network."""
