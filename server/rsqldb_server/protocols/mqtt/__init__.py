"""MQTT 3.1.1 and 5. Numbers such as [MQTT-3.1.2-4] name rules of the OASIS standard for version 5."""
