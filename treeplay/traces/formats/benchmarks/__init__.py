"""Read the trace formats that other benchmark tools define, and write Weka traces."""
