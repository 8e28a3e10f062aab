"""A file for each trace format. To add one, write it and list it in detect.py."""
