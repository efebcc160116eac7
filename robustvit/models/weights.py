"""Load weights whole or not at all."""

from torch import Tensor, nn

from robustvit.errors import RobustvitError, some_of

Weights = dict[str, Tensor]


def misfits(network: nn.Module, weights: Weights) -> dict[str, list[str]]:
    wanted = network.state_dict()
    return {
        # Old files lack BatchNorm's count of batches, which inference ignores.
        "missing": [k for k in wanted if k not in weights and "num_batches_tracked" not in k],
        "unexpected": [key for key in weights if key not in wanted],
        "of the wrong shape": [
            f"{key} {tuple(weights[key].shape)} instead of {tuple(value.shape)}"
            for key, value in wanted.items()
            if key in weights and weights[key].shape != value.shape
        ],
    }


def load_weights(network: nn.Module, weights: Weights, source: object) -> None:
    faults = misfits(network, weights)
    faults["not finite"] = [key for key, value in weights.items() if not value.isfinite().all()]
    found = [f"{fault}: {some_of(keys, 3)}" for fault, keys in faults.items() if keys]
    if found:
        problem = f"{source} does not fit its architecture. Tensors {'; '.join(found)}"
        if 2 * len(faults["missing"]) > len(weights):
            problem += ". A network with other names than timm's needs "
            problem += "--arch torchvision:NAME or package.module:function"
        raise RobustvitError(problem)
    state = network.state_dict()  # it also carries the layers' versions, which MNASNet asks for
    state.update(weights)
    network.load_state_dict(state, strict=False)


def under(weights: Weights, prefix: str) -> Weights:
    return {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
