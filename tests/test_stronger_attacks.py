"""L2, targeted, smallest-perturbation, transfer and patch attacks, and other people's."""

from pathlib import Path

import pyautoattack
import pytest
import torch
import torchattacks
from PIL import Image
from scipy.optimize import brentq
from torch.utils.data import TensorDataset
from torchvision.transforms.functional import to_tensor
from toys import (
    Then,
    digit_dataset,
    hard_model,
    held_out_digits,
    linear_problem,
    linear_robust,
    outcome_rows,
    run_attack,
    seeded,
)

import robustvit
from robustvit import RobustvitError
from robustvit.attacks.apgd import APGD
from robustvit.attacks.autoattack import AutoAttack
from robustvit.attacks.bsr import BSR
from robustvit.attacks.dim import DIM
from robustvit.attacks.fast import Fast
from robustvit.attacks.mi import MI
from robustvit.attacks.patch_fool import PatchFool
from robustvit.attacks.pgd import PGD
from robustvit.attacks.smallest import Smallest
from robustvit.models.timm_internals import attention_map


def evaluate(cells, model=None, data=None, key="cells", **options):
    Path("s.yaml").write_text(f"{key}: [{cells}]")
    return robustvit.evaluate(
        model or hard_model(), data or digit_dataset(100), "s.yaml", **options
    )


def nearest_boundary(model, x, y, norm):
    """For a linear model: against each rival, the best change grows along one clipped ray."""
    weight, logits = model[1].weight.detach().double(), model(x).detach().double()
    distances = []
    for image, label, own in zip(x.double().flatten(1), y, logits, strict=True):
        each = []
        for rival in set(range(len(weight))) - {int(label)}:
            lead = weight[rival] - weight[label]

            def change(t, lead=lead, image=image):
                return (image + t * (lead.sign() if norm == "linf" else lead)).clamp(0, 1) - image

            gap = own[label] - own[rival]
            t = brentq(lambda t, lead=lead, gap=gap: float(lead @ change(t) - gap), 0, 1e4)
            each.append(change(t).norm(torch.inf if norm == "linf" else 2))
        distances.append(min(each))
    return torch.stack(distances).float()


@pytest.mark.parametrize("attack", [Smallest(), Smallest(norm="l2")], ids=["linf", "l2"])
@pytest.mark.parametrize("classes", [2, 10])
def test_every_smallest_perturbation_is_within_two_percent_of_the_closed_form(attack, classes):
    model, x, y = linear_problem(60, classes)
    found = run_attack(attack, model, x, y)
    ours = (found.image - x).flatten(1).norm(torch.inf if attack.norm == "linf" else 2, dim=1)
    ratio = ours / nearest_boundary(model, x, y, attack.norm)
    assert found.fooled.all() and 0.995 < ratio.min() <= ratio.max() < 1.02


def test_the_curve_gives_the_closed_form_accuracy_at_each_budget():
    model, x, y = linear_problem(100)
    summary = robustvit.evaluate(model, TensorDataset(x, y), "curve")
    smallest = summary.shown("Sequential", "smallest-linf")
    for eps in (0.002, 0.01, 0.03):
        assert abs((smallest > eps).sum() - int(linear_robust(model, x, y, eps).sum())) <= 1
    assert "Accuracy against the budget" in (summary.folder / "report.md").read_text()


def test_fast_reaches_the_closed_form():
    model, x, y = linear_problem(100)
    assert torch.equal(
        ~run_attack(Fast(eps=0.01), model, x, y).fooled, linear_robust(model, x, y, 0.01)
    )


@pytest.mark.parametrize(
    ("attack", "classes"),
    [
        (PGD(norm="l2", eps=0.2, step_size=0.1, steps=30), 2),
        (APGD(norm="l2", eps=0.2), 2),
        (AutoAttack(norm="l2", eps=0.2, steps=20, queries=5), 5),
    ],
    ids=["pgd", "apgd", "autoattack"],
)
def test_l2_attacks_reach_the_closed_form_and_keep_their_bound(attack, classes):
    model, x, y = linear_problem(60, classes)
    distance = nearest_boundary(model, x, y, "l2")
    found = run_attack(attack, model, x, y)
    clear = (distance / 0.2 - 1).abs() > 0.02
    assert 0.2 < (distance < 0.2).float().mean() < 0.8 and not found.fault.any()
    assert torch.equal(found.fooled[clear], distance[clear] < 0.2)
    assert (found.image - x).flatten(1).norm(dim=1).max() <= 0.2001


def test_l2_apgd_succeeds_at_pyautoattacks_rate():
    model, (x, y) = hard_model(), held_out_digits()
    peer = pyautoattack.autopgd_base.APGDAttack(model, norm="L2", eps=0.6).perturb(x, y)
    rate = (model(peer).argmax(1) != y).float().mean()
    assert 0.2 < rate < 0.8
    assert (
        abs(run_attack(APGD(norm="l2", eps=0.6), model, x, y).fooled.float().mean() - rate) < 0.02
    )


@pytest.mark.parametrize(
    ("name", "peer"), [("pgd-t", torchattacks.PGD), ("mi-t", torchattacks.MIFGSM)]
)
def test_targeted_attacks_reach_their_goal_at_torchattacks_rate(name, peer):
    model, (x, y) = hard_model(), held_out_digits()
    result = evaluate(
        f"{{attack: {name}, eps: 0.25, step_size: 0.04, steps: 20}}",
        data=TensorDataset(x, y),
    ).rows[1]
    goal = (y + torch.randint(1, 10, y.shape, generator=seeded(0))) % 10
    attack = peer(model, 0.25, 0.04, 20)
    attack.set_mode_targeted_by_label(quiet=True)
    rate = 100 * (model(attack(x, goal)).argmax(1) == goal)[model(x).argmax(1) == y].float().mean()
    assert 20 < rate < 85 and abs(result.target_success - rate) < 9
    assert result.success_rate > result.target_success


def view(attack, x):
    rows = torch.arange(len(x))
    return attack.view(x, {"key": rows * 7919, "step": 0 * rows})


def test_dim_shrinks_half_of_the_images_by_up_to_a_tenth():
    shown = view(DIM(eps=0.1), torch.ones(400, 1, 64, 64)).mean((1, 2, 3))
    assert 0.42 < (shown > 0.9999).float().mean() < 0.58
    assert shown.min() == pytest.approx(1 / 1.1**2, abs=0.01)


def test_bsr_without_rotation_only_moves_pixels_about():
    ramp = torch.linspace(0, 1, 200)
    x = torch.stack([ramp.expand(200, -1), ramp.expand(200, -1).T]).expand(20, -1, -1, -1)
    shown = view(BSR(eps=0.1, most_degrees=0), x)
    assert (shown.flatten(2).sort().values - x.flatten(2).sort().values).abs().mean() < 0.005
    assert (shown - x).abs().mean() > 0.15
    assert view(BSR(eps=0.1), torch.ones(20, 1, 64, 64)).mean() < 0.95  # turned corners are black


def test_copies_that_are_not_transformed_give_plain_mi():
    x, y = held_out_digits(50)
    plain, copied = (
        run_attack(attack, hard_model(), x, y, transfer=True).image
        for attack in (MI(eps=0.1), BSR(eps=0.1, blocks=1, most_degrees=0, copies=3))
    )
    assert ((plain - copied).abs() > 1e-4).float().mean() < 0.002


def test_the_ensemble_is_attacked_through_the_mean_of_its_members_logits():
    members = [hard_model(), Then(hard_model(), before=torch.square)]
    options = {
        "model": Then(hard_model(), before=torch.sqrt),
        "data": digit_dataset(100),
        "eps": 0.2,
    }
    together = robustvit.evaluate(
        suite="transfer-strong", surrogates=members, only="ensemble/mi*", **options
    )
    by_hand = Then(torch.nn.Identity(), lambda x: (members[0](x) + members[1](x)) / 2)
    alone = robustvit.evaluate(suite="transfer-strong", surrogates=by_hand, only="*/mi*", **options)
    assert 0 < together.rows[1].correct == alone.rows[1].correct < together.rows[0].correct
    with pytest.raises(RobustvitError, match="belongs under transfer"):
        evaluate("{attack: bsr, eps: 0.1}")


def test_attention_maps_rebuild_timms_own_attention_output(digits_checkpoint):
    block = robustvit.load(digits_checkpoint).network.blocks[0]
    tokens = torch.randn(2, 17, 32, generator=seeded(0))
    values = block.attn.qkv(block.norm1(tokens))[:, :, 64:].unflatten(2, (4, 8)).transpose(1, 2)
    rebuilt = block.attn.proj((attention_map(block, tokens) @ values).transpose(1, 2).flatten(2))
    assert torch.allclose(rebuilt, block.attn(block.norm1(tokens)), atol=1e-5)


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


def test_the_official_suite_gives_pyautoattacks_figure():
    model, x, y = linear_problem(8, classes=3)
    summary = robustvit.evaluate(model, TensorDataset(x, y), "autoattack-official", eps=0.02)
    assert 0 < summary.rows[1].correct == linear_robust(model, x, y, 0.02).sum() < 8


def test_a_suite_can_name_a_torchattacks_attack():
    theirs = evaluate("{attack: 'torchattacks:BIM', eps: 0.15, alpha: 5/255, steps: 10}")
    ours = evaluate("{attack: bim, eps: 0.15, step_size: 5/255}")
    assert theirs.rows[1].cell == "bim-0.15" and theirs.rows[1].mean_passes > 9
    assert (
        abs(theirs.rows[1].correct - ours.rows[1].correct) <= 2 and 20 < ours.rows[1].correct < 80
    )
    with pytest.raises(RobustvitError, match="did you mean alpha"):
        evaluate("{attack: 'torchattacks:BIM', eps: 0.1, alpah: 0.1}")


def test_a_users_class_is_held_to_its_bound(tmp_path):
    (tmp_path / "my_attacks.py").write_text(
        "class Invert:\n"
        "    def __init__(self, model): pass\n"
        "    def __call__(self, images, labels): return 1 - images\n"
    )
    summary = evaluate(
        "{id: free, attack: 'my_attacks:Invert'}, "
        "{id: bound, attack: 'my_attacks:Invert', eps: 0.1}",
    )
    free, bound = summary.rows[1:]
    assert free.errors == 0 and free.accuracy < 20
    assert {
        row["error"]
        for row in outcome_rows(summary.folder)
        if row["cell"] == "bound" and row["clean_correct"]
    } == {"point out of bounds"}
    assert bound.correct == 0


def test_saved_l2_images_stay_in_their_ball():
    x, _ = held_out_digits(100)
    evaluate("{id: a, attack: apgd-l2, eps: 0.6, steps: 10}", save_adversarial="adv")
    files = sorted(Path("adv").glob("*/*.png"))
    saved = torch.stack([to_tensor(Image.open(path)) for path in files])
    assert 0.55 < (saved - x).flatten(1).norm(dim=1).max() <= 0.6001


def test_the_budget_reaches_a_class_that_passes_its_options_on(tmp_path):
    (tmp_path / "wrapped.py").write_text(
        "import torchattacks\n"
        "class Mine(torchattacks.FGSM):\n"
        "    def __init__(self, model, **options): super().__init__(model, **options)\n"
    )
    _, theirs, ours = evaluate(
        "{attack: 'wrapped:Mine', eps: 0.15}, {attack: fgsm, eps: 0.15}"
    ).rows
    assert abs(theirs.correct - ours.correct) <= 2 and ours.correct < 80
