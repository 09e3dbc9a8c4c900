"""Reading MNIST or Fashion-MNIST from IDX files, for the examples and benchmarks."""

import gzip
import os
import urllib.request
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

SOURCES = {
    "fashion": "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
    "digits": "https://ossci-datasets.s3.amazonaws.com/mnist/",
}
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")  # from the package dataset-fashion-mnist


def read_idx(folder: Path, name: str, source: str) -> torch.Tensor:
    path = folder / name if (folder / name).exists() else folder / f"{name}.gz"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial, _ = urllib.request.urlretrieve(source + path.name, f"{path}.{os.getpid()}")
        os.replace(partial, path)
    raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
    return torch.tensor(np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3]).reshape(shape))


def load(split: str, folder: str | None = None, kind: str = "fashion") -> TensorDataset:
    """`split` is "train" or "t10k". The images have the shape (1, 28, 28) and values from -1 to 1."""
    default = DEBIAN_FOLDER if kind == "fashion" and DEBIAN_FOLDER.exists() else Path("data", kind)
    place = Path(folder).expanduser() if folder else default
    images = read_idx(place, f"{split}-images-idx3-ubyte", SOURCES[kind])
    labels = read_idx(place, f"{split}-labels-idx1-ubyte", SOURCES[kind])
    return TensorDataset(images[:, None] / 127.5 - 1, labels.long())
