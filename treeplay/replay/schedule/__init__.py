"""When each request is due. It runs on any clock, and knows no socket."""
