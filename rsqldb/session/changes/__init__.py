"""Creating, changing and dropping jobs, so that the tables which they fill stay equal to their queries."""
