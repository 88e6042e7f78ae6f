"""What operators remember: indexed collections, in memory and on disk, and their checkpoints."""
