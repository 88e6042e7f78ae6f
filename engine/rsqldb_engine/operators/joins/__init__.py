"""The join operators: regular, interval, temporal and lookup."""
