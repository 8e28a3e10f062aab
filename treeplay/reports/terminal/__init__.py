"""These modules format results as text for the terminal. Each text gives its answer first."""
