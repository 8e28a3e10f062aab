from treeplay.traces.formats.benchmarks.weka_writer import weka_values as weka_values  # noqa # FORWARD
