"""Outside brokers as stores. Each implements `broker.Broker`, and `store.py` builds a whole store on that."""
