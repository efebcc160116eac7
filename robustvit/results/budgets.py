"""How distances on the pixel scale are written."""


def _in_255ths(value: float) -> str | None:
    scaled = value * 255
    return str(round(scaled)) if abs(scaled - round(scaled)) < 1e-9 else None


def budget_label(value: float) -> str:
    """For ids: 8 for 8/255, and 0.031 for 0.031."""
    return _in_255ths(value) or f"{value:.6g}"


def budget_text(value: float) -> str:
    whole = _in_255ths(value)
    return f"{whole}/255" if whole and value else f"{value:.6g}"
