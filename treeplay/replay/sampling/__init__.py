"""This package chooses which trace is played next, and reads it before a lane needs it."""
