"""What every layer of the SQL package uses: errors, types, settings and serialization."""
