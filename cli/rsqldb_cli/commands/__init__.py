"""What the commands do. `main.py` and `apps/` declare their options."""
