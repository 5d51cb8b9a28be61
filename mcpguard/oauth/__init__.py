"""OAuth building blocks that the server, the client and the broker share."""
