"""Writing a step's output and its rejected rows."""
