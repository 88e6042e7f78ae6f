"""Tables and views: how statements define them, and how they are kept."""
