"""Fits training to the memory: by the microbatch, by checkpointing, and by the weights it keeps.

None of these moves a result by more than float rounding.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from transformers import PreTrainedModel

from stages.core.model import batching, blocks, devices, fsdp, residence, streaming
from stages.core.train import chunked_loss
from stages.core.train.learner import Learner
from stages.core.train.settings import Finetune

T = TypeVar("T")
_SAVED = 2  # A block saves so many times what it takes in a pass without gradients.
_BYTES_OF_A_LOGIT = 24  # the two models' logits, probabilities and gradient, in fp32
# It is better to recompute than to run fewer tokens at once, and more than the most are no faster.
_LEAST_TOKENS = 2**10
_MOST_TOKENS = {"cuda": 2**14, "cpu": 2**12}  # A shared prefix runs once for each microbatch.


class Choice(NamedTuple):
    """How a step trades memory for time."""

    microbatch_size: int
    checkpointing: bool
    on_the_fly: bool  # It needs checkpointing, or autograd would keep the weights.

    def __str__(self) -> str:
        checkpointing = f"{'with' if self.checkpointing else 'without'} gradient checkpointing"
        making = ", making each block's weights from its codes as it runs" * self.on_the_fly
        return f"microbatches of {self.microbatch_size}, {checkpointing}{making}"


def microbatch_bytes(
    model: PreTrainedModel, where: devices.Placement, tokens: int, checkpointing: bool = True
) -> int:
    """Returns about what a pass forwards and backwards over so many tokens takes."""
    config, depth = model.config.get_text_config(), len(blocks.find_all(model))
    block = _SAVED * batching.activation_bytes(config, where.dtype)
    inputs = depth * config.hidden_size * where.dtype.itemsize
    saved = inputs + block * 3 // 2 if checkpointing else (depth + 1) * block
    logits = min(tokens * config.vocab_size, chunked_loss.CHUNK_ELEMENTS[where.device.type])
    return int(tokens * saved + logits * _BYTES_OF_A_LOGIT)


def tuned_head_bytes(model: PreTrainedModel) -> int:
    """Returns what the loss takes for a head that learns: a copy and two gradients, in fp32."""
    weight = model.get_output_embeddings().weight
    return int(12 * weight.numel()) if weight.requires_grad else 0


def choose(learner: Learner, settings: Finetune, longest: Callable[[], int]) -> Choice:
    """Resolves each `auto`, alike on all ranks. `longest` gives the most tokens in a sequence."""
    model, ranks = learner.model, learner.ranks
    size, checkpointing = settings.microbatch_size, settings.gradient_checkpointing
    if size != "auto" and checkpointing != "auto" and not learner.keeping_bytes:
        return Choice(size, checkpointing, False)
    where, tokens = devices.Placement(model.device, model.dtype), longest()
    share = math.ceil(settings.batch_size / ranks.count)
    most = min(share, max(1, _MOST_TOKENS[where.device.type] // tokens) if size == "auto" else size)
    (free,) = ranks.least(_free_bytes(learner, where))

    def fitting(checkpoints: bool, on_the_fly: bool) -> Choice:
        room = free - (learner.making_bytes + learner.keeping_bytes * (not on_the_fly))
        sizes = range(most, 0, -1)
        fit = (n for n in sizes if microbatch_bytes(model, where, n * tokens, checkpoints) <= room)
        return Choice(next(fit, 0), checkpoints, on_the_fly)

    has_blocks, can_make = bool(blocks.find_all(model)), bool(learner.keeping_bytes)
    ways = [(False, False)] * (checkpointing is not True and not streaming.is_streamed(model))
    ways += [(True, False)] * (checkpointing == "auto" and has_blocks)
    ways += [(True, can_make)] * (can_make or not ways)
    choices = [fitting(*way) for way in ways]
    enough = min(most, math.ceil(_LEAST_TOKENS / tokens)) if size == "auto" else most
    choice = next((c for c in choices if c.microbatch_size >= enough), choices[-1])
    passes = math.ceil(share / max(1, choice.microbatch_size))
    return choice._replace(microbatch_size=math.ceil(share / passes) if size == "auto" else size)


def _free_bytes(learner: Learner, where: devices.Placement) -> int:
    """Returns what is left once there are gradients and moments, if no weights are kept."""
    model = learner.model
    tuned = [tensor for group in learner.parameter_groups(0, 0) for tensor in group["params"]]
    coming = 3 * sum(tensor.nbytes for tensor in tuned if tensor.device.type == where.device.type)
    coming += sum(fsdp.local(w).nbytes for w in model.parameters() if w.requires_grad)
    if learner.ranks.sharded or streaming.is_streamed(model):  # One block runs, and one arrives.
        named = blocks.find(model).values()
        coming += 2 * max(residence.placed_bytes(block.parameters(), where) for block in named)
    return streaming.usable_bytes(where) - coming - tuned_head_bytes(model)


class Fit:
    """Applies a `Choice` to a learner, and makes it more frugal whenever the memory runs out."""

    def __init__(self, learner: Learner, choice: Choice, may_repeat: bool = True) -> None:
        """A rank `may_repeat` work only if the others do not wait for it in the midst of that."""
        self._learner, self._may_repeat = learner, may_repeat
        self._apply(choice)

    def run(self, attempt: Callable[[int], T]) -> T:
        """Returns `attempt(microbatch_size)`, which is begun anew after each failure."""
        while True:
            try:
                return attempt(self.choice.microbatch_size)
            except RuntimeError as error:
                frugal = self._more_frugal()
                if not (frugal and self._may_repeat and batching.is_out_of_memory(error)):
                    raise
            self._learner.clear_gradients()
            self._apply(frugal)
            devices.free_memory()  # Only here has the traceback let go of the attempt's tensors.
            print(f"out of memory, so going on in {frugal}")

    def agree(self) -> None:
        """Gives all ranks the most frugal choice that any has come to."""
        size, checkpointing, on_the_fly = self.choice
        size, plain, keeps = self._learner.ranks.least(size, not checkpointing, not on_the_fly)
        self._apply(Choice(size, not plain, not keeps))

    def _more_frugal(self) -> Choice | None:
        size, checkpointing, on_the_fly = self.choice
        if size > 1:
            return self.choice._replace(microbatch_size=size // 2)
        if not checkpointing and blocks.find_all(self._learner.model):
            return self.choice._replace(checkpointing=True)
        return Choice(1, True, True) if self._learner.keeping_bytes and not on_the_fly else None

    def _apply(self, choice: Choice) -> None:
        self.choice = choice
        if choice.checkpointing:
            self._learner.enable_gradient_checkpointing()
        self._learner.set_on_the_fly(choice.on_the_fly)


def asked_for(settings: Finetune, learner: Learner) -> list[Any]:
    """Returns what, beside the memory, a choice follows from."""
    ranks = learner.ranks
    return [settings.microbatch_size, settings.gradient_checkpointing, ranks.count, ranks.sharded]
