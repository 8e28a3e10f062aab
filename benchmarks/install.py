"""Measure the size of a default install, and the AgentX harness's. This needs the package index.

python -m benchmarks.install [--peer ENVIRONMENT]
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import distributions
from pathlib import Path

ROOT = Path(__file__).parent.parent
PEER = "agentx-harness==1.0.12"
_IN_EVERY_ENVIRONMENT = ("pip", "setuptools")


def tracked_files() -> list[str]:
    listing = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
    return [name for name in listing.split("\0") if (ROOT / name).is_file()]


def copy_project(folder: Path) -> Path:
    """Copy the project, because building it leaves files in the source folder."""
    for name in tracked_files():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder


def pip(environment: Path, *args: object) -> None:
    command = [sys.executable, "-m", "pip", "-q", "--python", environment, *args]
    subprocess.run(list(map(str, command)), check=True)


def install(environment: Path, *args: object) -> Path:
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    pip(environment, "install", *args)
    return environment


def megabytes_by_package(environment: Path) -> dict[str, float]:
    """Add up every file that the installer recorded, bytecode included."""
    [site] = environment.glob("lib/python*/site-packages")
    sizes = {}
    for package in distributions(path=[str(site)]):
        if package.name not in _IN_EVERY_ENVIRONMENT:
            paths = [Path(file.locate()) for file in package.files or ()]
            sizes[package.name] = sum(path.stat().st_size for path in paths if path.exists()) / 1e6
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help=f"an environment that holds only {PEER}")
    given = parser.parse_args().peer
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ours = megabytes_by_package(install(folder / "ours", copy_project(folder / "source")))
        peer = megabytes_by_package(given or install(folder / "peer", PEER))
    print(f"{'':16}{'packages':>8}{'MB':>7}  largest")
    for label, sizes in [("treeplay", ours), ("agentx-harness", peer)]:
        largest = sorted(sizes, key=sizes.get, reverse=True)[:5]
        listed = ", ".join(f"{package} {sizes[package]:.0f}" for package in largest)
        print(f"{label:16}{len(sizes):8}{sum(sizes.values()):7.0f}  {listed}")
    print(f"{'ratio':16}{len(ours) / len(peer):8.2f}{sum(ours.values()) / sum(peer.values()):7.3f}")


if __name__ == "__main__":
    main()
