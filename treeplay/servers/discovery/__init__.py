"""Find out what runs behind the URLs of a run, and how it is configured."""
