"""This package summarizes what was scraped during a run: counters, series and GPU readings."""
