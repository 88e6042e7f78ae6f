"""The message formats: decoders from messages to columns, and encoders back."""
