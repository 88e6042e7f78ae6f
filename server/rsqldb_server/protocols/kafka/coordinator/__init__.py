"""The group coordinator: members, rebalances and the metadata of committed offsets."""
