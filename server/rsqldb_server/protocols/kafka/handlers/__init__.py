"""The handlers of Kafka requests, one module for each family. `apis.py` lists them."""
