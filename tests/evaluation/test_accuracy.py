from sklearn.metrics import top_k_accuracy_score
from toys import digit_folders, digits

import robustvit


def test_eval_gives_scikit_learns_top1_and_top5_on_each_set(command, tmp_path, digits_checkpoint):
    for name, rows in (("a", range(100)), ("b", range(100, 300))):
        digit_folders(tmp_path / name, rows)
    out = command(f"eval --data a --data b --target {digits_checkpoint}")[1]
    x, y = digits()
    logits = robustvit.load(digits_checkpoint)(x).detach()
    for name, rows in (("a", slice(100)), ("b", slice(100, 300))):
        (line,) = (words for words in map(str.split, out.splitlines()) if words[1:2] == [name])
        expected = [f"{100 * top_k_accuracy_score(y[rows], logits[rows], k=k):.1f}" for k in (1, 5)]
        assert [line[3], line[5]] == expected
