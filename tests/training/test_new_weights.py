import torch
from timm.models.vision_transformer import VisionTransformer

from robustvit.training.new_weights import mimetic


def test_mimetic_products_have_the_diagonals_of_trockman_and_kolter():
    torch.manual_seed(0)
    vit = VisionTransformer(8, 2, embed_dim=64, depth=1, num_heads=2)
    mimetic(vit)
    attention = vit.blocks[0].attn
    query, key, value = attention.qkv.weight.detach().chunk(3)
    for product, sign in ((query.T @ key, 1), (attention.proj.weight.detach() @ value, -1)):
        assert (sign * product.diag() > 0).all()
        assert sign * product.diag().mean() > 5 * (product - product.diag().diag()).std()
