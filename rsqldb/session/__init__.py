"""Running scripts. Each is rehearsed whole on copies of what it would change, and only then performed."""
