"""How distances on the pixel scale are written."""


def _in_255ths(value: float, norm: str) -> str | None:
    scaled = value * 255
    return str(round(scaled)) if norm == "linf" and abs(scaled - round(scaled)) < 1e-9 else None


def budget_label(value: float, norm: str) -> str:
    """For ids: 8 for 8/255, and 0.031 for 0.031."""
    return _in_255ths(value, norm) or f"{value:.6g}"


def budget_text(value: float, norm: str) -> str:
    whole = _in_255ths(value, norm)
    return f"{whole}/255" if whole and value else f"{value:.6g}"


def distance_text(value: float, norm: str, sign: str = "") -> str:
    return f"{255 * value:{sign}.3g}/255" if norm == "linf" else f"{value:{sign}.3g}"
