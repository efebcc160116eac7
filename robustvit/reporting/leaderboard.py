"""Each target's entry for RobustBench, in the layout of its `model_info` folder."""

import json

from robustvit.analysis.audit.checks import MEANINGS
from robustvit.analysis.conclusions import Conclusions
from robustvit.runs.manifest import CLEAN
from robustvit.utils.files import as_folder_name

BOARD_NORMS = {"linf": "Linf", "l2": "L2"}


def board_cautions(conclusions: Conclusions) -> list[str]:
    board = conclusions.summary.manifest["data"].get("board")
    if not (board and board["departures"]):
        return []
    return [f"This is no leaderboard figure: it is from {', and '.join(board['departures'])}."]


def submissions(conclusions: Conclusions) -> dict[str, str]:
    """The JSON of each target that has finished, by its path within the run folder."""
    summary, found = conclusions.summary, {}
    if not (board := summary.manifest["data"].get("board")):
        return {}
    for target in conclusions.targets:
        if (target, board["cell"]) not in summary.verdicts or not summary[
            target, board["cell"]
        ].complete:
            continue
        official = summary[target, board["cell"]]
        alike = (
            r
            for r in conclusions.accuracy_rows(target)
            if (r.norm, r.eps) == (official.norm, official.eps)
        )
        lowest = min(row.accuracy or 0 for row in alike)
        flags = [MEANINGS[check] for check in conclusions.flags_on(target, board["cell"])]
        remarks = [*board_cautions(conclusions), *(f"The audit found that {f}." for f in flags)]
        entry = {
            "link": "",
            "name": target,
            "authors": "",
            "additional_data": None,
            "number_forward_passes": 1,
            "dataset": board["dataset"],
            "venue": "",
            "architecture": summary.manifest["targets"][target]["description"],
            "eps": board["eps"],
            "clean_acc": f"{summary[target, CLEAN].accuracy:.2f}",
            "reported": f"{lowest:.2f}",
            "autoattack_acc": f"{official.accuracy:.2f}",
            "footnote": " ".join(remarks) or None,
        } | ({"unreliable": True} if flags else {})
        name = as_folder_name(target.removeprefix("robustbench:"))
        path = f"model_info/{board['dataset']}/{BOARD_NORMS[board['norm']]}/{name}.json"
        found[path] = json.dumps(entry, indent=2, ensure_ascii=False) + "\n"
    return found
