"""From a file, a pipe or a dataset to rows with typed fields."""
