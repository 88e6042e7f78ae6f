"""Starting workers, and sending them their code."""
