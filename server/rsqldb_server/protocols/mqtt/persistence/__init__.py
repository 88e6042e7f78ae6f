"""What the MQTT broker stores: published messages, retained messages and sessions."""
