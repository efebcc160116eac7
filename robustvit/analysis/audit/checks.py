"""The audit's checks. Each reads only the run folder, and says whether an evaluation has worked."""

from dataclasses import replace
from itertools import permutations, product

import numpy as np

from robustvit.analysis.audit.evidence import USE_FAST, Evidence, Finding, ids, needs
from robustvit.analysis.audit.gradient import ADVICE, gradient_predicts_change
from robustvit.analysis.reach import falls_short, reach_text
from robustvit.analysis.summary import Result, Summary
from robustvit.errors import some_of
from robustvit.runs.manifest import CLEAN
from robustvit.threats.budgets import budget_text, is_unbounded

# fp32's softmax is exactly one-hot from a gap of about 100. Trained networks stay well below this.
MAX_LOGIT_RANGE = 300
# Fewer steps than this are a fixed recipe, not an attempt to converge.
MIN_STEPS_TO_CONVERGE = 20


def _robust_count(row: Result) -> int:
    return row.correct or 0


def deterministic(evidence: Evidence) -> Finding:
    draws = evidence.probe["draws"]
    if evidence.probe["drifted"]:
        detail = "An image gave other outputs later in the run: the model is random, or changes."
        advice = "freeze the model's state, and draw from torch's generator"
        return Finding("flag", detail, (CLEAN, *ids(evidence.rows)), advice)
    if draws == 1:
        return Finding("pass", "Repeated passes on a fixed image gave the same output.")
    fresh = evidence.probe["fresh_draws"]
    scoring = f"figures are expected accuracies, from {fresh} fresh draws an image"
    detail = f"Outputs are random. Gradients are averaged over {draws} draws, and "
    detail += f"{scoring if fresh else 'one wrong draw counts as a mistake'}."
    return Finding("flag", detail, ids(evidence.rows), "expect it to vary between runs", True)


def logits(evidence: Evidence) -> Finding:
    if not (ending := evidence.probe["ending"]) or evidence.gradient["labels_only"]:
        return Finding("pass", "No final softmax or sigmoid was found.")
    if evidence.summary.manifest["targets"][evidence.target]["classes"] == 2:
        ending = "softmax or sigmoid"  # one sigmoid reaches the probe as two probabilities
    detail = f"The model ends in a {ending}, which the attacks undid as far as rounding allows."
    return Finding("flag", detail, ids(evidence.white_box), f"remove the {ending}", True)


def logit_scale(evidence: Evidence) -> Finding:
    spread = evidence.probe["logit_range"]
    detail = f"On a fixed image, the logits span {spread:.3g}."
    if spread <= MAX_LOGIT_RANGE:
        return Finding("pass", detail)
    affected = [row for row in evidence.white_box if not evidence.cell(row)["scale_invariant"]]
    detail += " The softmax saturates, and attacks on cross-entropy weaken."
    advice = "scale the logits down, or use --suite fast"
    return Finding("flag", detail, ids(affected), advice, is_handled=not affected)


def gradients(evidence: Evidence) -> Finding:
    faulty = [row for row in evidence.rows if row.errors]
    if not (faulty or evidence.white_box):
        return needs("a white-box attack")
    if not faulty:
        return Finding("pass", f"No image had a fault in any of {len(evidence.rows)} cells.")
    verdicts = [evidence.summary.verdicts[evidence.target, row.cell] for row in faulty]
    causes = some_of(dict.fromkeys(cause for v in verdicts for cause in v.errors))
    detail = f"{causes.capitalize()} on up to {max(row.errors for row in faulty)} images"
    if any((v.faulty & v.robust).any() for v in verdicts):
        return Finding("flag", f"{detail}, which were left unattacked.", ids(faulty), USE_FAST)
    advice = "fix the attack" if "bounds" in causes else "fix the model"
    return Finding("flag", f"{detail}, which count as not robust.", ids(faulty), advice)


def _beaten(evidence: Evidence, strong: list[Result], weak: list[Result], wanted: str) -> Finding:
    """Flag the `strong` attacks of a budget if a `weak` one of no larger budget beats them all."""
    leads = []
    for other, budget in product(weak, sorted({row.eps or 0 for row in strong})):
        peers = [row for row in strong if (row.norm, row.eps) == (other.norm, budget)]
        peers = peers if other.eps and other.eps <= budget else []
        if not peers:
            continue
        lead = min(map(_robust_count, peers)) - _robust_count(other)
        leads.append((lead, other.cell, min(peers, key=_robust_count).cell))
        if lead > evidence.slack:
            detail = (
                f"{other.cell} fools {lead} more images than {some_of(ids(peers))}, "
                "so those figures are too high."
            )
            return Finding("flag", detail, ids(peers), USE_FAST)
    if not leads:
        return needs(wanted)
    _, weaker, stronger = max(leads)
    closest = _pair(evidence, stronger, weaker)
    return Finding("pass", f"The closest of {len(leads)} pairs: {closest}.")


def _pair(evidence: Evidence, first: str, second: str) -> str:
    ours, theirs = (
        _robust_count(evidence.summary[evidence.target, cell]) for cell in (first, second)
    )
    return f"{first} leaves {ours} images, and {second} leaves {theirs}"


def iterative_beats_one_step(evidence: Evidence) -> Finding:
    thorough = list(filter(evidence.is_thorough, evidence.iterative))
    one_step = [row for row in evidence.white_box if row.steps == 1]
    return _beaten(evidence, thorough, one_step, "FGSM and an iterative attack at one budget")


def white_box_beats_black_box(evidence: Evidence) -> Finding:
    untargeted = [row for row in evidence.iterative if row.target_success is None]
    black_box = [row for row in evidence.rows if evidence.threat(row) != "white-box"]
    wanted = "a white-box and a black-box attack at one budget"
    return _beaten(evidence, untargeted, black_box, wanted)


def success_rises_with_budget(evidence: Evidence) -> Finding:
    rows = [row for row in evidence.white_box if row.eps and evidence.is_thorough(row)]
    pairs = [
        (_robust_count(small) - _robust_count(large), small, large)
        for small, large in permutations(rows, 2)
        if (small.attack, small.steps) == (large.attack, large.steps)
        and (small.eps or 0) < (large.eps or 0)
    ]
    if not pairs:
        return needs("one white-box attack at two budgets")

    def fails(gain: int, small: Result, large: Result) -> bool:
        # A small sample may have no image between two small budgets, but a large one must gain.
        is_far = large.steps != 1 and (large.eps or 0) >= max(2 * (small.eps or 0), 32 / 255)
        return gain < -evidence.slack or (
            gain <= 0 and is_far and _robust_count(large) > evidence.slack
        )

    failing = [pair for pair in pairs if fails(*pair)]
    _, small, large = min(failing or pairs, key=lambda pair: pair[0])
    counts = _pair(evidence, large.cell, small.cell)
    if not failing:
        return Finding("pass", f"The least gain in {len(pairs)} pairs of budgets: {counts}.")
    too_high = [large for _, _, large in failing]
    # One long step often overshoots. The worst case then counts the shorter step's successes.
    is_one_step = all(row.steps == 1 for row in too_high)
    advice = "read the worst case" if is_one_step else USE_FAST
    return Finding("flag", f"{counts}.", ids(too_high), advice, is_one_step)


def unbounded_attack_succeeds(evidence: Evidence) -> Finding:
    unbounded = [
        row
        for row in evidence.white_box
        if is_unbounded(row.norm, row.eps) or evidence.cell(row)["figure"] == "distance"
    ]
    if not unbounded:
        return needs("an attack at 255/255")
    if left := max(map(_robust_count, unbounded)):
        detail = f"{left} images withstand any change at all, so the gradients mislead."
        return Finding("flag", detail, ids(evidence.white_box), USE_FAST)
    return Finding("pass", f"No image is left by {some_of(ids(unbounded))}.")


def converged(evidence: Evidence) -> Finding:
    single = [row for row in evidence.iterative if evidence.cell(row)["single_run"]]
    long, most = [row for row in single if (row.steps or 0) >= MIN_STEPS_TO_CONVERGE], 0
    for row in long:
        verdicts = evidence.summary.verdicts[evidence.target, row.cell]
        is_late = verdicts.passes > 0.8 * (row.steps or 0)
        late = int((np.isfinite(verdicts.distance) & is_late).sum())
        most = max(most, late)
        if late > evidence.slack:
            detail = f"{row.cell} fooled {late} images in its last fifth, so it had not converged."
            return Finding("flag", detail, (row.cell,), "give it more steps")
    if not long:
        return needs(f"an attack of {MIN_STEPS_TO_CONVERGE} steps or more")
    return Finding("pass", f"At most {most} images fell in the last fifth of {some_of(ids(long))}.")


def steps_reach_budget(evidence: Evidence) -> Finding:
    known = [row for row in evidence.rows if row.eps and evidence.cell(row)["reach"] is not None]
    short = [row for row in known if falls_short(evidence.cell(row))]
    # An attack that has fooled every image needs to go no further.
    if doubtful := [
        row for row in short if _robust_count(row) and not evidence.cell(row)["published_steps"]
    ]:
        row = doubtful[0]
        detail = (
            f"{row.cell} reaches only {reach_text(evidence.cell(row))} of its budget of "
            f"{budget_text(row.eps or 0, row.norm or '')}, so its figure is too high."
        )
        return Finding("flag", detail, ids(doubtful), "give it longer or more steps")
    if not known:
        return Finding("pass", "No attack has steps of a fixed size.")
    detail = f"The steps of {len(known) - len(short)} of {len(known)} cells reach their budgets."
    rest = f" The rest are marked: {some_of(ids(short))}." if short else ""
    return Finding("pass", detail + rest)


# What a flag of each check says about a model, in plain words.
CHECKS = {
    deterministic: "its outputs vary from one pass to the next",
    gradient_predicts_change: "its gradient misleads attacks",
    logits: "it ends in a softmax or a sigmoid",
    logit_scale: "its logits are very large",
    gradients: "an attack could not work on some images",
    iterative_beats_one_step: "a single step beats the iterative attacks",
    white_box_beats_black_box: "a black-box attack beats the white-box ones",
    success_rises_with_budget: "a larger budget does not fool more images",
    unbounded_attack_succeeds: "even an unbounded attack leaves some images",
    converged: "an attack had not converged",
    steps_reach_budget: "an attack's steps end short of its budget",
}
NAMES = {check: check.__name__.replace("_", "-") for check in CHECKS}
MEANINGS = {NAMES[check]: meaning for check, meaning in CHECKS.items()}


def _explained(finding: Finding, evidence: Evidence) -> Finding:
    """Weak plain attacks are no news on a model that misleads them, if an adaptive one has run."""
    plain = set(ids(evidence.white_box)) - set(ids(evidence.adaptive))
    is_known = evidence.gradient["fault"] and evidence.adaptive and set(finding.cells) <= plain
    if finding.status != "flag" or not is_known:
        return finding
    return replace(finding, advice=ADVICE, is_handled=True)


def audit(summary: Summary) -> dict[tuple[str, str], Finding]:
    """By target and check."""
    return {
        (evidence.target, NAMES[check]): _explained(check(evidence), evidence)
        for evidence in (Evidence(summary, target) for target in summary.manifest["asked"])
        for check in CHECKS
    }
