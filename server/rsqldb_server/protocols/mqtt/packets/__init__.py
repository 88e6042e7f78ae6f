"""MQTT's packets, and how a published message maps to a stored one."""
