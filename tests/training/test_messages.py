import pytest

import robustvit


@pytest.mark.parametrize(("eta", "is_warned"), [(0, True), (2, False)])
def test_a_run_says_so_if_its_jigsaw_head_has_not_learnt(caplog, eta, is_warned):
    robustvit.train(jigsaw=True, eta=eta, steps=100, embed_dim=32, depth=1, learning_rate=6e-3)
    assert ("still near chance" in caplog.text) == is_warned
    results = robustvit.evaluate("ckpt.pt", suite="clean", limit=20, allow_chance=True)
    assert ("Note: The jigsaw head of ckpt.pt" in str(results)) == is_warned
