"""Each way to give a model or data, beside the plain way, on the same work.

    python benchmarks/input_paths.py --data DIR

DIR holds nips2017/ and cifar10/. Each figure is the best of two runs through Python.
"""

import pickle
import struct
import tempfile
from pathlib import Path
from typing import Any

import click
import numpy as np
import timm
import torch
import torchvision
from common import print_table, seconds
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import robustvit


class Wrapped(nn.Module):
    def __init__(self, network: nn.Module, ending: Any = lambda logits: logits) -> None:
        super().__init__()
        self.network, self.ending = network, ending

    def forward(self, x: torch.Tensor) -> Any:
        return self.ending(self.network(x))


def small_cnn() -> nn.Module:
    torch.manual_seed(0)
    stem = (nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU())
    return nn.Sequential(*stem, nn.Flatten(), nn.Linear(2048, 10)).eval()


def compare(title: str, cases: dict[str, tuple[Any, Any]], suite: str, **options: Any) -> None:
    """The first of the `cases`, each a model and its data, is the plain one."""

    def timed(model: Any, data: Any) -> float:
        with tempfile.TemporaryDirectory() as out:
            return seconds(lambda: robustvit.evaluate(model, data, suite, out=out, **options))

    times = {name: min(timed(*case) for _ in range(2)) for name, case in cases.items()}
    plain = next(iter(times.values()))
    rows = [[name, f"{time:.1f}", f"{time / plain:.2f}"] for name, time in times.items()]
    print_table([title, "Seconds", "Of the first"], rows)


def stored_forms(x: torch.Tensor, y: torch.Tensor, folder: Path) -> dict[str, Any]:
    pixels, labels = (255 * x).round().byte().permute(0, 2, 3, 1).numpy(), y.numpy()
    for at, image in enumerate(pixels):
        (folder / f"png/{labels[at]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"png/{labels[at]}/{at}.png")
    np.save(folder / "images.npy", pixels)
    np.save(folder / "labels.npy", labels)
    np.savez_compressed(folder / "all.npz", x=pixels, y=labels)
    batch = {"data": pixels.transpose(0, 3, 1, 2).reshape(len(x), -1), "labels": y.tolist()}
    (folder / "test_batch").write_bytes(pickle.dumps(batch))
    idx = folder / "t10k-images-idx3-ubyte"
    idx.write_bytes(struct.pack(">4i", 2051, len(x), 32, 32) + pixels[..., 0].tobytes())
    header = struct.pack(">2i", 2049, len(x))
    (folder / "t10k-labels-idx1-ubyte").write_bytes(header + y.byte().numpy().tobytes())
    return {
        "PNG files in class folders": folder / "png",
        "Tensors": (x, y),
        "DataLoader": DataLoader(TensorDataset(x, y), 100),
        ".npy": folder / "images.npy",
        "Compressed .npz": folder / "all.npz",
        "CIFAR's batch": folder / "test_batch",
        "idx": idx,
    }


@click.command(help=__doc__)
@click.option("--data", required=True, type=Path)
def main(data: Path) -> None:
    network = small_cnn()
    x, _ = robustvit.load_images(data / "cifar10", network, limit=10_000)
    with torch.no_grad():
        network[-1].bias -= network(x).mean(0)  # so that it predicts every class
        y = network(x).argmax(1)
    with tempfile.TemporaryDirectory() as folder:
        cases = {name: (network, form) for name, form in stored_forms(x, y, Path(folder)).items()}
        options = {"size": 32, "channels": 3, "mean": 0, "std": 1, "label_base": 0}
        compare(
            "10,000 small images, FGSM",
            cases,
            "whitebox",
            only="fgsm-4",
            allow_chance=True,
            **options,
        )

    pairs = x[:2000], y[:2000]
    forms = {
        "A user's module": Wrapped(network),
        "Logits in a dictionary": Wrapped(network, lambda z: {"logits": z}),
        "fp64": Wrapped(small_cnn()).double(),
        "Frozen TorchScript": torch.jit.freeze(torch.jit.script(network)),
        "A function on tensors": lambda x: network(x),
        "A function on numpy arrays": lambda x: network(torch.from_numpy(x)).detach().numpy(),
    }
    forms["fp64"].network.load_state_dict(network.state_dict())  # type: ignore[attr-defined]
    cases = {name: (model, pairs) for name, model in forms.items()}
    compare(
        "A small CNN, 2,000 images, Square", cases, "blackbox-query", only="square-50", eps="1/255"
    )

    with tempfile.TemporaryDirectory() as folder:
        theirs = torchvision.models.resnet50()
        theirs.load_state_dict(timm.create_model("resnet50.a1_in1k", pretrained=True).state_dict())
        torch.save(theirs.state_dict(), path := Path(folder) / "w.pth")
        models = {
            "A timm name": "timm:resnet50.a1_in1k",
            "A file, as timm's network": f"{path}::arch=resnet50",
            "A file, as torchvision's": f"{path}::arch=torchvision:resnet50",
            "transformers": "hf:microsoft/resnet-50",
        }
        cases = {name: (model, data / "nips2017") for name, model in models.items()}
        compare("ResNet-50, 16 photographs, FGSM and PGD", cases, "whitebox", only="*-4", limit=16)


if __name__ == "__main__":
    main()
