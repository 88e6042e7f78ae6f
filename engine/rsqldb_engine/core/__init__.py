"""What every layer of the engine uses: batches, time, windows, expressions and errors."""
