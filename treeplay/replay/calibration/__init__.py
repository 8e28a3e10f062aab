"""Times a server's decode steps and prefill from the client, with the batch held still."""
