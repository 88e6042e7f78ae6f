"""The `rsqldb` command."""
