"""The RPC by which workers reach the coordinator's store."""
