"""This package writes each report as a single HTML file that works offline."""
