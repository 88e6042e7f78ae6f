"""The protocols of other brokers, over the database's own topics. Each has a `server.serve(port)`."""
