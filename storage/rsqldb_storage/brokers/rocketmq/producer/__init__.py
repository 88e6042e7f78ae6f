"""Exactly-once writes to RocketMQ: leases, idempotent writers and the sends to each broker."""
