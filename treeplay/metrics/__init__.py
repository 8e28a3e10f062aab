"""Everything that is a pure function of run folders."""
