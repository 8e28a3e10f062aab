"""This package decides whether a result may be used, and writes its warnings."""
