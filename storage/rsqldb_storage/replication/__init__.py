"""Leader-follower replication of a store's commit log. The server carries its requests over the network."""
