"""State checkpoints: their manifests, and the changelog topic from which the local store can be rebuilt."""
