import torch
from toys import (
    digit_dataset,
    hard_model,
    held_out_digits,
    run_attack,
)

import robustvit
from robustvit.attacks.patch_fool import PatchFool
from robustvit.models.timm_internals import attention_map


def test_patch_fool_changes_only_the_most_attended_patch_and_beats_noise_there(digits_checkpoint):
    vit, (x, _) = robustvit.load(digits_checkpoint).network, held_out_digits(100)
    found, noise = (
        run_attack(PatchFool(steps=steps), vit, x, vit(x).argmax(1)) for steps in (60, 1)
    )
    assert found.fooled.sum() > noise.fooled.sum() + 10 and not found.fault.any()
    changed = torch.nn.functional.max_pool2d((found.image != x).float(), 2).flatten(1)[found.fooled]
    attended = attention_map(vit.blocks[0], vit._pos_embed(vit.patch_embed(x))).mean((1, 2))[:, 1:]
    assert (changed.sum(1) == 1).all()
    assert torch.equal(changed.argmax(1), attended.argmax(1)[found.fooled])


def test_patch_fool_on_a_model_without_attention_says_what_it_did():
    summary = robustvit.evaluate(hard_model(), digit_dataset(), "patch")
    assert "by the gradient" in (summary.folder / "report.md").read_text()
