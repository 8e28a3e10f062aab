"""These modules write to the terminal and handle its signals."""
