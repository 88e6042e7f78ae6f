"""The storage layer: topics and their shards, over pluggable storage engines and outside brokers.

It knows no schema.
"""
