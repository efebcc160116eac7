import pytest

from robustvit.attacks.base import ATTACKS


def test_a_name_cannot_be_registered_twice():
    assert "pgd" in ATTACKS
    with pytest.raises(ValueError, match=r"already taken in robustvit\.attacks\.pgd"):
        ATTACKS.register(type("Other", (), {"name": "pgd"}))
