"""What the test of a target's gradient showed, and how far the adaptive attacks can be trusted."""

from collections import Counter

from robustvit.analysis.audit.evidence import USE_FAST, Evidence, Finding, ids, needs
from robustvit.errors import some_of
from robustvit.runs.outcomes import MEANS

ADVICE = "report the adaptive figure, as an upper bound"
# Queries are weak. If they add this share of the successes, better gradients would add more.
MAX_SHARE_OF_QUERIES = 0.1


def gradient_predicts_change(evidence: Evidence) -> Finding:
    found = evidence.gradient
    if not found["checked"]:
        return needs("a white-box or a query attack")
    means: Counter[str] = Counter()
    for row in evidence.adaptive:
        means += evidence.summary.verdicts[evidence.target, row.cell].means
    worked = ", ".join(f"{count} by {MEANS[name]}" for name, count in means.most_common())
    worked = f" Successes of the adaptive cells: {worked}." if means else ""
    by_queries = means["queries"] + means["decisions"]
    queries_win = by_queries > max(2, MAX_SHARE_OF_QUERIES * means.total())
    if not (fault := found["fault"] or ("queries beat its gradient" if queries_win else "")):
        if found["ratio"] is None:
            return Finding("pass", f"The model gives a gradient.{worked}")
        change = f"{found['ratio']:.2f} times what the gradient predicted"
        return Finding("pass", f"A step changed the margin by {change}.{worked}")

    detail = f"Plain attacks are misled: {fault}.{worked}"
    replaced = [
        r for r in evidence.rows if found["labels_only"] and evidence.cell(r)["label_only_title"]
    ]
    if replaced:
        swap = "{label_only_title} ran in place of {title}".format(**evidence.cell(replaced[0]))
        detail += f" {swap} in {some_of(ids(replaced))}."
    cells = ids(evidence.white_box + replaced)
    if not cells:
        return Finding("pass", f"No attack followed the gradient, although {fault}.")
    if not evidence.white_box:
        return Finding("flag", detail, cells, "compare it by --suite label-only", True)
    if not evidence.adaptive:
        return Finding("flag", detail, cells, USE_FAST)
    if queries_win or not found["sources"]:
        detail += " No gradient that works was found, so even the adaptive figure is too high."
        return Finding("flag", detail, cells, "give a differentiable --stand-in")
    return Finding("flag", detail, cells, ADVICE, True)
