"""Short versions of all registered attacks, and the points that they try on a toy model.

Run this file to record the traces of new attacks, and of new versions of old ones.
"""

import json
from dataclasses import fields
from pathlib import Path

from robustvit.attacks.base import ATTACKS, AnyNorm, WholeBatch
from robustvit.attacks.factory import make_attack
from robustvit.evaluation.prepare.behaviour import attack_trial

FILE = Path(__file__).with_name("traces.json")
SHORT = {"steps": 4, "later_steps": 2, "queries": 20, "rivals": 2, "copies": 2}


def short_attacks(budget):
    """Each attack in each of its norms, by name. `budget(norm)` gives its `eps`."""
    found = {}
    for name, kind in ((name, kind) for name, kind in ATTACKS.items() if kind.searches):
        keys = {field.name for field in fields(kind)}
        for norm in kind.norms() if issubclass(kind, AnyNorm) else [kind.norm]:
            values = SHORT | {"norm": norm, "eps": budget(norm) if "eps" in keys else None}
            attack = make_attack(name, {key: values[key] for key in keys & values.keys()}, name)
            found[attack.full_name] = attack
    return found


# The others are another library's code, or need a ViT.
TRACED = {
    n: a for n, a in short_attacks(lambda norm: 0.03).items() if not isinstance(a, WholeBatch)
}


def trace(attack):
    return attack_trial(attack, attack.only_transfers).behaviour["hard/points"]


def recorded():
    return json.loads(FILE.read_text())


if __name__ == "__main__":
    known, lines = recorded(), []
    for name, attack in sorted(TRACED.items()):
        key = f"{name}, version {attack.version}"
        points = known.get(key) or [float(f"{value:.3g}") for value in trace(attack)]
        lines.append(f"  {json.dumps(key)}: {json.dumps(points)}")
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
