"""Search as an evaluation does, and keep the points that it finds."""

import torch
from torch import Tensor

from robustvit.attacks.base import Attack
from robustvit.errors import RobustvitError, some_of
from robustvit.evaluation.inference.passes import RedoInFlight
from robustvit.evaluation.inference.prepared_model import PreparedModel
from robustvit.evaluation.on_tensors.request import Request
from robustvit.evaluation.probe.eval_mode import eval_mode
from robustvit.evaluation.probe.gradient_check import CHECKED_IMAGES
from robustvit.evaluation.schedule.attack_result import concatenated
from robustvit.evaluation.schedule.clean_batch import clean_pass
from robustvit.evaluation.schedule.search import search
from robustvit.evaluation.verify.faults import FAULTS
from robustvit.utils.devices import measuring_on, private_generators
from robustvit.utils.tensors import per_image


def until_fooled(attack: Attack, request: Request) -> Tensor:
    """As in an evaluation: each image stops at its first success, which fp32 confirms."""
    model, x, y, key = request.classifier(), request.x, request.y, request.key
    with (
        private_generators(int(key[0]) % 2**32, x.device),
        measuring_on(x.device),
        eval_mode(model, x.device),
    ):
        prepared = PreparedModel(model, x.device)
        request.check_labels(len(prepared.classes), model.name)
        request.set_precision(prepared)
        if attack.is_adaptive or not prepared.profile.is_library_model:
            prepared.gradients.run_check(x[:CHECKED_IMAGES], prepared.batch_size.images)
        while True:
            try:
                results = list(search(attack, clean_pass(prepared, x, y, key, attack.starts_clean)))
                break
            except RedoInFlight:  # the model now runs in a more exact way
                continue
    result = concatenated(results)
    if len(faults := result.fault[~result.fooled & (result.fault > 0)]) == len(x):
        causes = some_of(FAULTS[fault] for fault in faults.unique().tolist())
        raise RobustvitError(
            f'{attack.full_name} cannot work on {model.name}: {causes}; use "fast"'
        )
    image = torch.where(
        per_image(attack.allows(result.image, x[result.row])), result.image, x[result.row]
    )
    return x.index_copy(0, result.row, image)
