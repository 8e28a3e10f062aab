"""Runs against real SGLang on a GPU, whose truths are known. tests/README.md lists them."""

import tarfile
from pathlib import Path


def unpack(name, folder):
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder / name
