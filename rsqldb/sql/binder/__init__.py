"""From syntax trees to typed plans."""
