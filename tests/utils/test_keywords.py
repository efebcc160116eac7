import pytest
from toys import digit_dataset, hard_model

import robustvit
from robustvit.errors import RobustvitError
from robustvit.utils.keywords import in_python_terms


def test_python_callers_are_told_of_keywords_and_the_command_of_options(command):
    message = (
        "give --label-column or --split all; --input-size 24x32, --allow-chance goes on (`a --b`)"
    )
    assert in_python_terms(message) == (
        'give label_column= or split="all"; size=(24, 32), allow_chance=True goes on (`a --b`)'
    )
    with pytest.raises(RobustvitError, match=r"^option: limit must be 1 or more"):
        robustvit.evaluate(hard_model(), digit_dataset(), "whitebox", limit=0)
    assert "--data nowhere:" in command("attack --suite clean --target toys:mlp --data nowhere")[2]
