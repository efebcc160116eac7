import pytest
import timm
import torch
import torch.nn.functional as F
from toys import read_checkpoint

from robustvit import RobustvitError
from robustvit.config.recipe import read_recipe
from robustvit.data.labels.classes import imagenet_classes
from robustvit.models.jigsaw import JigsawBranch
from robustvit.training.initial_model import initial_model


def test_fine_tuning_keeps_the_backbone_and_known_classes_and_resizes_positions(digits_checkpoint):
    donor = read_checkpoint(digits_checkpoint)["model"]
    recipe = read_recipe("digits", {"input_size": 12})
    vit = initial_model(recipe, ("7", "new", "3"), (1, 8, 8), [digits_checkpoint]).model.network
    assert torch.equal(vit.blocks[1].mlp.fc1.weight, donor["blocks.1.mlp.fc1.weight"])
    assert torch.equal(vit.head.weight[[0, 2]], donor["head.weight"][[7, 3]])
    assert vit.pos_embed.shape[1] == 1 + 36


def test_swins_22k_head_gives_up_the_rows_of_imagenets_classes(monkeypatch):
    create = timm.create_model

    def numbered(name, pretrained=False, **options):
        network = create(name, **options, depths=(1, 1, 1, 1))
        network.head.fc.bias.data = torch.arange(float(network.num_classes)) * pretrained
        return network

    monkeypatch.setattr(timm, "create_model", numbered)
    rows = initial_model(
        read_recipe("swin", {"input_size": 96}), imagenet_classes(), (3, 224, 224), ()
    ).model.network.head.fc.bias
    assert rows[:5].tolist() == [359, 368, 460, 475, 486]  # how Swin's map22kto1k.txt begins
    assert (rows == 0).nonzero().tolist() == [[850]]  # teddy is not among the 22k


def test_the_authors_weights_keep_both_heads_once_their_classes_are_named():
    network = timm.create_model("deit_tiny_patch16_224", num_classes=2)
    head = JigsawBranch(network, 0.5).head.state_dict()
    torch.save(
        {"net": network.state_dict() | {f"jigsaw.{k}": v for k, v in head.items()}}, "net.pth"
    )
    arguments = (read_recipe("co-teaching"), ("a", "b"), (3, 224, 224), ["net.pth"] * 2)
    with pytest.raises(RobustvitError, match="--classes"):
        initial_model(*arguments, {"arch": "deit-tiny"})
    start = initial_model(*arguments, {"arch": "deit-tiny", "classes": ["b", "a"]})
    assert torch.equal(start.model.network.nets[1].head.weight, network.head.weight.flip(0))
    assert torch.equal(start.jigsaw_heads[0]["4.weight"], head["4.weight"])


@pytest.mark.parametrize("channels", [3, 1])
def test_with_a_grid_each_patch_is_seen_as_if_it_were_enlarged(no_downloads, channels):
    def network(name, **changes):
        recipe = read_recipe(name, {"arch": "deit-tiny"} | changes)
        return initial_model(recipe, ("a", "b"), (channels, 32, 32)).model.network.eval()

    small, large = network("finetune-small"), network("finetune", input_size=128)
    x = torch.rand(2, channels, 32, 32)
    patches = x.expand(-1, 3, -1, -1).unfold(2, 4, 4).unfold(3, 4, 4)
    enlarged = F.interpolate(patches.flatten(1, 3), 16, mode="bicubic", antialias=True)
    image = enlarged.view(2, 3, 8, 8, 16, 16).transpose(3, 4).reshape(2, 3, 128, 128)
    torch.testing.assert_close(
        small.forward_features(x), large.forward_features(image), atol=1e-4, rtol=0
    )
