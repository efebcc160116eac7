"""manifest.json: everything that decides a run's outcomes."""

import json
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NotRequired

from pydantic import TypeAdapter, ValidationError
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from robustvit.errors import RobustvitError
from robustvit.files import write_text

FORMAT_VERSION = 3
FILE_NAME = "manifest.json"
# What a model or an attack did on fixed probes, as a few numbers for each.
Behaviour = dict[str, list[float]]


class DataRecord(TypedDict):
    source: str
    split: str
    # The layout, the split and the labels' column, each with its origin.
    description: str
    n: int
    available: int
    fingerprint: str
    unlabelled: bool


class ProbeRecord(TypedDict):
    draws: int
    # Of a random model: the draws that score each image. With 0, one wrong draw was a mistake.
    fresh_draws: int
    ending: str | None
    logit_range: float
    # Its outputs changed with use during the run.
    drifted: bool


class GradientRecord(TypedDict):
    """Whether a target's gradient predicts its real change."""

    checked: bool
    # Why it does not, as a clause.
    fault: str
    # The real change over the predicted one.
    ratio: float | None
    labels_only: bool
    # Where the adaptive attacks got their gradients.
    sources: list[str]
    # The name and the weights' hash of a model that the user gave for its gradient.
    stand_in: str


UNCHECKED = GradientRecord(
    checked=False, fault="", ratio=None, labels_only=False, sources=[], stand_in=""
)


class ModelRecord(TypedDict):
    description: str
    weights: str
    # The hash of its weights together with its source files, if it was given as a function.
    weights_and_code: str
    # Also for a function: a hash of the user's own functions that its network calls.
    reached_code: str
    behaviour: Behaviour
    # How far its outputs vary in a way that no seed fixes.
    scatter: float
    preprocessing: dict[str, Any]
    input: str
    classes: int
    # The outputs that competed, if not all did.
    kept: list[int] | None
    output_of: dict[str, int | None]
    labels: str
    class_names: dict[str, str]
    probe: ProbeRecord
    gradient: GradientRecord


class CellRecord(TypedDict):
    attack: str
    version: int
    title: str
    threat: Literal["none", "white-box", "query", "transfer"]
    figure: Literal["robust", "top1", "distance"]
    targeted: bool
    # It sees through defences by itself.
    adaptive: bool
    parameters: dict[str, Any]
    surrogate: str | None
    norm: str | None
    eps: float | None
    steps: int | None
    # The furthest that its steps can go, where that is known.
    reach: float | None
    # Of an attack from outside robustvit: what it did to a toy model, a hash of its source file,
    # and one of just the user's own functions that it calls.
    behaviour: Behaviour
    code: str
    reached_code: str
    # Of a worst case: the attacks within its budget, and those that may have a success within it.
    members: NotRequired[list[str]]
    others: NotRequired[list[str]]


class Manifest(TypedDict):
    format_version: int
    data: DataRecord
    seed: int
    precision: str
    targets: dict[str, ModelRecord]
    surrogates: dict[str, ModelRecord]
    cells: dict[str, CellRecord]
    # The cells of each target.
    asked: dict[str, list[str]]
    groups: dict[str, list[str]]
    notes: list[str]
    versions: list[dict[str, str]]


ROLES: tuple[Literal["targets", "surrogates"], ...] = ("targets", "surrogates")


def has_top1(cell: CellRecord) -> bool:
    """Whether the image that the attack returned was scored, even if the clean one was wrong."""
    return cell["surrogate"] is not None or cell["figure"] == "top1"


@cache
def _checker() -> TypeAdapter[Manifest]:
    return TypeAdapter(Manifest)


def read_manifest(folder: Path) -> Manifest:
    """In today's format, whichever release wrote it."""
    path = folder / FILE_NAME
    if not path.is_file():
        raise RobustvitError(f"{folder} is not a run folder: it has no {FILE_NAME}")
    try:
        stored = json.loads(path.read_bytes())
        if (version := stored["format_version"]) > FORMAT_VERSION:
            raise RobustvitError(f"{path} has format version {version}; upgrade robustvit")
        manifest = _checker().validate_python(upgraded(stored))
    except ValidationError as error:
        raise _damaged(path, f" at {'.'.join(map(str, error.errors()[0]['loc']))}") from error
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError) as error:
        raise _damaged(path) from error
    asked, groups = manifest["asked"], manifest["groups"]
    unknown = {*asked, *chain(*groups.values())} - manifest["targets"].keys()
    if unknown := unknown | {*chain(*asked.values())} - manifest["cells"].keys():
        raise _damaged(path, f" at {min(unknown)}")
    return manifest


def _damaged(path: Path, where: str = "") -> RobustvitError:
    return RobustvitError(
        f"{path} is damaged{where}, or is not robustvit's; restore it, or remove the folder to "
        "compute its outcomes again"
    )


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """The one place that knows what earlier formats lacked."""
    for upgrade in (_from_format_1, _from_format_2)[stored["format_version"] - 1 :]:
        upgrade(stored)
    return stored | {"format_version": FORMAT_VERSION}


def _from_format_1(stored: dict[str, Any]) -> None:
    stored["data"] = {"description": "", "unlabelled": False} | stored["data"]
    for model in (*stored["targets"].values(), *stored["surrogates"].values()):
        model.setdefault("kept", None)
        model.setdefault("output_of", {})
        first_outputs = model.pop("signature")
        is_steady = model["probe"]["draws"] == 1
        model["behaviour"] = {"noise/first outputs": first_outputs} if is_steady else {}
        model |= {"weights_and_code": model["weights"], "reached_code": "", "scatter": 0.0}
        model["probe"]["drifted"] = False
    for cell in stored["cells"].values():
        parameters = cell["parameters"]
        stepping = json.loads(parameters["options"]) if "path" in parameters else parameters
        step, steps = stepping.get("step_size", stepping.get("alpha")), stepping.get("steps")
        cell |= {"version": 1, "reach": step * steps if step and steps else None}
        cell |= {"behaviour": {}, "code": parameters.pop("code", ""), "reached_code": ""}


def _from_format_2(stored: dict[str, Any]) -> None:
    for model in (*stored["targets"].values(), *stored["surrogates"].values()):
        model["probe"]["fresh_draws"], model["gradient"] = 0, UNCHECKED
    for cell in stored["cells"].values():
        cell["adaptive"] = False


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_text(folder / FILE_NAME, json.dumps(manifest, indent=2, ensure_ascii=False) + "\n")
