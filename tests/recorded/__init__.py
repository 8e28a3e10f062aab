"""These runs were made on SGLang with a GPU, and their truths are known. See tests/README.md."""

import tarfile
from pathlib import Path


def unpack(name, folder):
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder / name
