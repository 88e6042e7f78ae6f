"""Jobs: what is kept of each, and how they are started, stopped and changed."""
