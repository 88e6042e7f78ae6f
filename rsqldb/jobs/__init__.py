"""SQL jobs: their stored records, and how they are started, stopped and changed."""
