"""Messages as plain lists, for comparing."""


def rows(messages):
    """(offset, key, value) for each."""
    keys = messages.keys.to_list() if messages.keys is not None else [None] * len(messages)
    return list(zip(messages.offsets.tolist(), keys, messages.values.to_list(), strict=True))


def read_all(store, topic, shard=0, **limits):
    offset, end = store.bounds(topic, shard)
    found = []
    while offset < end:
        messages, offset = store.read(topic, shard, offset, **limits)
        found += rows(messages)
    return found


def values(store, topic, shard=0, **limits):
    return [value for _, _, value in read_all(store, topic, shard, **limits)]
