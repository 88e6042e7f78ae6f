"""What every layer of storage uses: files, notifications and scheduling."""
