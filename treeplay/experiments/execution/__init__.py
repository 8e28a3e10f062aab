"""Make the runs that a strategy asks for, and manage their folders."""
