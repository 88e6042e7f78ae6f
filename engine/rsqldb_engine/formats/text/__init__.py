"""What the text formats share: byte ranges, and parsing and formatting values as text."""
