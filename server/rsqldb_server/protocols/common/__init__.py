"""What all wire protocols share: framing, limits, group commit and long polls."""
