"""What a run leaves on disk: the typed files of a run folder, and how they are read and written."""
