"""The handlers of RocketMQ requests, one module for each family. `server.py` lists them."""
