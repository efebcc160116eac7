import csv
from pathlib import Path

from toys import read_checkpoint


def test_a_sweep_ends_in_one_table(command):
    status, out, _ = command("sweep --eta 0.5,1 --mask-ratio 0.25 --set steps=3 --set depth=1")
    rows = list(csv.DictReader(Path("sweep/sweep.csv").read_text().splitlines()))
    assert status == 0 and "From plain" in out
    assert [(row["eta"], row["mask_ratio"]) for row in rows] == [
        ("0", ""),
        ("0.5", "0.25"),
        ("1.0", "0.25"),
    ]
    assert read_checkpoint("sweep/eta1-mask0.25.pt")["recipe"]["eta"] == 1
