"""Merge a known network's layers into fewer, larger calls to the CPU's kernels."""

import operator
from copy import deepcopy
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from robustvit.backends import onednn
from robustvit.backends.attention import MAX_KEYS_FOR_PLAIN_ATTENTION
from robustvit.backends.layers import pair
from robustvit.backends.profile import Profile
from robustvit.backends.vit_blocks import FusedBlocks, can_fuse
from robustvit.models.shortcuts import EnsembleShortcut, Function, VitShortcut


def fused(network: Function, dtype: torch.dtype, profile: Profile) -> Function:
    """For what `shortcut` gives. Any other function comes back as it is."""
    if isinstance(network, EnsembleShortcut):
        return replace(network, networks=[fused(each, dtype, profile) for each in network.networks])
    if isinstance(network, fx.GraphModule):
        return _with_fused_convolutions(network, dtype, profile)
    if not isinstance(network, VitShortcut) or not profile.is_library_model:
        return network
    is_short = network.vit.patch_embed.num_patches < MAX_KEYS_FOR_PLAIN_ATTENTION
    if is_short and network.whole_blocks and all(map(can_fuse, network.whole_blocks)):
        return replace(network, whole_blocks=[FusedBlocks(network.whole_blocks, dtype)])
    return network


class FusedConvolution(nn.Module):
    """Its kernel also adds the residual and applies the ReLU that follow it."""

    def __init__(self, layer: nn.Conv2d, dtype: torch.dtype) -> None:
        super().__init__()
        window = (pair(layer.padding), pair(layer.stride), pair(layer.dilation), layer.groups)
        self.layer = onednn.Convolution(layer.weight, layer.bias, onednn.Window(*window), dtype)

    def forward(self, x: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
        # Nothing in the kernel is worth catching, and each catch takes Python's lock.
        with torch._C.DisableTorchFunction():
            return onednn.apply(self.layer, x, residual, relu)


def _with_fused_convolutions(
    network: fx.GraphModule, dtype: torch.dtype, profile: Profile
) -> fx.GraphModule:
    """A copy of a traced network's graph. It shares every layer that it does not replace."""
    merged = fx.GraphModule(network, deepcopy(network.graph))
    modules, graph = dict(network.named_modules()), merged.graph

    def module_of(node: fx.Node) -> nn.Module | None:
        return modules.get(str(node.target)) if node.op == "call_module" else None

    def sole_user(node: fx.Node) -> fx.Node | None:
        return next(iter(node.users)) if len(node.users) == 1 else None

    def is_relu(node: fx.Node | None) -> bool:
        return node is not None and (
            type(module_of(node)) is nn.ReLU or node.target in (F.relu, torch.relu)
        )

    for node in list(graph.nodes):
        if type(module_of(node)) is nn.Identity:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    for node in list(graph.nodes):
        layer = module_of(node)
        if type(layer) is not nn.Conv2d:
            continue
        if layer.padding_mode != "zeros" or isinstance(layer.padding, str):
            continue
        chain, residual, after = [node], None, sole_user(node)
        if after and after.target is operator.add and len(after.all_input_nodes) == 2:
            (residual,) = set(after.all_input_nodes) - {node}
            chain.append(after)
        if relu := is_relu(last := sole_user(chain[-1])):
            chain.append(last)
        own = torch.float32 if profile.stays_exact(layer.weight, dtype) else dtype
        merged.add_submodule(name := f"fused_{node.name}", FusedConvolution(layer, own))
        with graph.inserting_after(chain[-1]):
            chain[-1].replace_all_uses_with(graph.call_module(name, (node.args[0], residual, relu)))
        for replaced in reversed(chain):
            graph.erase_node(replaced)
    merged.recompile()
    return merged
