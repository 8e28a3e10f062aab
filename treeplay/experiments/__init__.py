"""Which runs to make: one, a sweep, a ramp or a search, or none but in virtual time."""
