"""What a trace leaves unsaid: its agents, its edges and its messages."""
