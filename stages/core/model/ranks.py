"""The processes that work on one stage together, and what they exchange."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from stages.core.errors import UserError

T = TypeVar("T")
_BUCKET_ELEMENTS = 2**24
_LONG_WAIT = timedelta(days=7)


@dataclass(frozen=True)
class Ranks:
    """This process's place among them. All must call the methods in the same order.

    If `sharded`, each holds some rows of every weight, the same rows as FSDP gives it. Otherwise
    each holds all, and so "its rows" are the whole tensor.
    """

    index: int = 0
    count: int = 1
    sharded: bool = False

    @property
    def leads(self) -> bool:
        """Whether this is rank 0, which prints, and writes what only one may write."""
        return self.index == 0

    def barrier(self) -> None:
        """Waits for all ranks."""
        self.all_reduce(torch.zeros(()))

    def on_leader(self, work: Callable[[], object]) -> None:
        """Does `work` on the leader alone. The others wait, for longer than any collective may."""
        group = dist.new_group(backend="gloo", timeout=_LONG_WAIT) if self.count > 1 else None
        if self.leads:
            work()
        if isinstance(group, dist.ProcessGroup):
            dist.all_reduce(torch.zeros(()), group=group)
            dist.destroy_process_group(group)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums `tensor` over the ranks in place, and returns it."""
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor

    def any(self, *flags: bool) -> list[bool]:
        """Returns for each flag whether it is set on any rank."""
        return [bool(votes) for votes in self.all_reduce(torch.tensor(flags, dtype=torch.int32))]

    def least(self, *values: int) -> list[int]:
        """Returns for each value the lowest on any rank."""
        lowest = torch.tensor(values, dtype=torch.int64)
        if self.count > 1:
            dist.all_reduce(lowest, dist.ReduceOp.MIN)
        return lowest.tolist()

    def broadcast(self, value: T) -> T:
        """Returns the leader's `value` on every rank."""
        box = [value]
        if self.count > 1:
            dist.broadcast_object_list(box, 0, device=torch.device("cpu"))
        return box[0]

    def all_reduce_many(self, tensors: Sequence[Tensor]) -> None:
        """Sums each tensor over the ranks in place, in few messages."""
        for bucket in _buckets(tensors) if self.count > 1 else ():
            summed = self.all_reduce(torch.cat([tensor.flatten() for tensor in bucket]))
            for tensor, part in zip(bucket, summed.split([t.numel() for t in bucket]), strict=True):
                tensor.copy_(part.view_as(tensor))

    def rows(self, whole: Tensor) -> Tensor:
        """Returns this rank's shard along dim 0, as a view."""
        if not self.sharded:
            return whole
        each = -(-len(whole) // self.count)
        return whole[self.index * each : (self.index + 1) * each]

    def require_rows(self, name: str, whole: Tensor) -> None:
        """Refuses, on every rank alike, a weight of which the last rank would get no row."""
        if not len(replace(self, index=self.count - 1).rows(whole)):
            raise UserError(f"the rows of {name} cannot be shared out. Set sharding to ddp.")

    def whole(self, rows: Tensor, length: int) -> Tensor:
        """Gathers the ranks' shards into one tensor of `length` rows."""
        return _distributed(rows, length).full_tensor() if self.sharded else rows

    def as_dtensors(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        """Returns the shards as DTensors, which know their place. Scalars stay plain."""
        if not self.sharded:
            return dict(tensors)
        split = {key: tensor for key, tensor in tensors.items() if tensor.ndim}
        lengths = self.all_reduce(torch.tensor([len(tensor) for tensor in split.values()])).tolist()
        pairs = zip(split.items(), lengths, strict=True)
        return tensors | {key: _distributed(rows, length) for (key, rows), length in pairs}

    def gather(self, tensors: dict[str, Tensor], wanted: bool = True) -> dict[str, Tensor]:
        """Returns the whole tensors, or none on a rank where they are not `wanted`."""
        collected = {}
        for key, tensor in self.as_dtensors(tensors).items():
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            if wanted:
                collected[key] = whole
        return collected

    def gather_to_leader(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the whole tensors on the leader, and none on the other ranks."""
        return self.gather(tensors, self.leads)


ALONE = Ranks()


class Shared:
    """Tuned tensors that every rank needs whole. Each rank still optimises only its own rows."""

    def __init__(self, wholes: Sequence[Tensor], ranks: Ranks) -> None:
        self._pairs = [(w, nn.Parameter(ranks.rows(w.data))) for w in wholes if ranks.sharded]
        self._ranks = ranks
        self.parts: list[Tensor] = [part for _, part in self._pairs] or list(wholes)

    def gather(self) -> None:
        """Fills each whole tensor from the ranks' shards."""
        for whole, part in self._pairs:
            whole.data.copy_(self._ranks.whole(part.data, len(whole)))

    def scatter_gradients(self) -> None:
        """Sums the wholes' gradients over the ranks, and gives each shard its rows of the sum."""
        given = [(whole.grad, whole, part) for whole, part in self._pairs if whole.grad is not None]
        self._ranks.all_reduce_many([gradient for gradient, _, _ in given])
        for gradient, whole, part in given:
            whole.grad, part.grad = None, self._ranks.rows(gradient).clone()


@functools.cache
def mesh(device_type: str) -> DeviceMesh:
    """Returns the one-dimensional device mesh of all ranks."""
    assert dist.group.WORLD is not None
    return DeviceMesh.from_group(dist.group.WORLD, device_type)


def _distributed(rows: Tensor, length: int) -> DTensor:
    whole = torch.empty(length, *rows.shape[1:], device="meta")
    return DTensor.from_local(
        rows.detach(), mesh(rows.device.type), [Shard(0)], shape=whole.shape, stride=whole.stride()
    )


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and bucket[0].device != tensor.device:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        if (size := size + tensor.numel()) >= _BUCKET_ELEMENTS:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket
