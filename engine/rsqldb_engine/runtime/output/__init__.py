"""Writing a step's output, its rejects and its watermark."""
