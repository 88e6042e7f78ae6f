"""The `postgres-cdc` and `mysql-cdc` connectors: change data capture straight from a database's log.

A `Capture` thread copies the tables and then their changes into a `ChangeTopic`. Jobs read that, through `CdcSource`.
"""
