"""A server as leader or follower: talking to the others, forwarding, and changing its role."""
