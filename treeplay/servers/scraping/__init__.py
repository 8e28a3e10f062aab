"""Scrape a server's metrics pages, and turn them into samples of its counters and gauges."""
