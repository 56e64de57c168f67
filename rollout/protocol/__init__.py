"""What the server and its client both know: flags, limits, sockets and the JSON form of results."""
