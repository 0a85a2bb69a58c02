"""DTensors whose shards are not chunks, as when each of Q, K and V in one weight is cut apart.

    whole:   q0 q1 q2 q3 k0 k1 v0 v1
    rank 0:  q0 q1       k0    v0
    rank 1:        q2 q3    k1    v1

DTensor's own rules would take these parts for the two halves, and so would reorder the weight.
Hence a subclass, which works on the parts where order cannot matter and gathers everywhere else.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.distributed import tensor as distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.optim import optimizer
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_leaves, tree_map_only

from axloom.errors import ShardingError
from axloom.ir.index import dense_strides, hint
from axloom.sharding.cuts import Cut, Segments
from axloom.sharding.placement import PARTIAL, REPLICATED, Placement, Role, Shard

_ON_LISTS = "_foreach_", "_fused_"
_ELEMENTWISE = {"_to_copy", "alias", "clone", "copy_", "detach", "fill_", "zero_"}
_ELEMENTWISE |= {"empty_like", "full_like", "ones_like", "zeros_like"}
_IN_ANY_ORDER = {"_foreach_max", "_foreach_norm", "_foreach_powsum", "linalg_vector_norm", "sum"}
"""Reductions, if they are over every axis."""
_KEEPS_SUMS = {"add", "add_", "alias", "clone", "copy_", "detach", "zero_"}
"""What may be done to each term of a partial sum, if every operand is such a sum."""


class SegmentShard(distributed.Placement):
    """It is no `Shard`, so code that knows only PyTorch's placements refuses it."""

    def __init__(self, role: Shard) -> None:
        super().__init__()
        self.role = role

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SegmentShard) and self.role == other.role

    def __hash__(self) -> int:
        return hash(self.role)

    def __reduce__(self) -> Any:
        return SegmentShard, (self.role,)

    def __repr__(self) -> str:
        return f"SegmentShard(dim={self.role.axis}, cut={self.role.cut})"


class SegmentedDTensor(DTensor):
    """Each mesh dim that cuts it has a `SegmentShard`.

    One that no mesh dim cuts is a view of a gathered copy. Each operation on it gathers that copy
    again, and a write goes back to the tensor that it came from.
    """

    _viewed: tuple[SegmentedDTensor, torch.Tensor] | None = None
    """For such a view, the tensor and its copy."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(
        part: torch.Tensor, shape: Sequence[int], placement: Placement, mesh: DeviceMesh
    ) -> SegmentedDTensor:
        meta = TensorMeta(torch.Size(shape), tuple(map(hint, dense_strides(shape))), part.dtype)
        spec = DTensorSpec(mesh, segment_placements(placement), tensor_meta=meta)
        return SegmentedDTensor(part, spec, requires_grad=False)

    @staticmethod
    def cut_from(whole: DTensor, placements: Sequence[distributed.Placement]) -> Any:
        """`whole` is replicated."""
        placement, mesh = Placement(map(_role, placements)), whole.device_mesh
        part = _own_part(whole._local_tensor.detach(), placement, mesh)
        cut = SegmentedDTensor.of(part, whole.shape, placement, mesh)
        return _converted(whole, cut, lambda given: given.redistribute(mesh, whole.placements))

    @property
    def placement(self) -> Placement:
        return Placement(map(_role, self.placements))

    def to_local(self, **settings: Any) -> torch.Tensor:
        if self.placement.is_whole or not (self.requires_grad and torch.is_grad_enabled()):
            return super().to_local(**settings)
        return _converted(self, self._local_tensor.detach(), self._holding)

    def redistribute(
        self, device_mesh: DeviceMesh | None = None, placements: Any = None, **settings: Any
    ) -> DTensor:
        if placements is not None and tuple(placements) == self.placements and not self._viewed:
            return self
        with torch.no_grad():
            gathered = self._gathered().clone() if self._viewed else self._gathered()
        whole: Any = _converted(self, gathered, lambda given: self._holding(self._part_of(given)))
        return whole.redistribute(device_mesh, placements, **settings)  # type: ignore[no-any-return]

    @staticmethod
    def __tensor_unflatten__(*flattened: Any) -> DTensor:
        return _as_segmented(DTensor.__tensor_unflatten__(*flattened))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if not func.overloadpacket.__name__.startswith(_ON_LISTS):
            return _apply(func, args, kwargs or {})
        count = len(args[0])
        lists = [k for k, arg in enumerate(args) if isinstance(arg, list) and len(arg) == count]
        ours = [n for n in range(count) if any(type(args[k][n]) is cls for k in lists)]
        others = sorted(set(range(count)) - set(ours))
        results: dict[int, Any] = {}
        for group in filter(None, (others, *([n] for n in ours))):
            some = [[arg[n] for n in group] if k in lists else arg for k, arg in enumerate(args)]
            results.update(zip(group, _apply(func, some, kwargs or {}) or ()))
        return [results[n] for n in range(count)] if results else None

    def __create_write_items__(self, fqn: str, object: Any) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        properties = metadata.TensorProperties.create_from_tensor(self._local_tensor)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(fqn, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        self._raise_if_contains_partial_placements()
        return [ChunkStorageMetadata(at, part.shape) for at, part in self._blocks().items()]

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        return self._blocks()[index.offset]

    def _blocks(self) -> dict[torch.Size, torch.Tensor]:
        """This rank's part as boxes of the whole tensor, by their first corners."""
        device, runs = _device_in(self.device_mesh), []
        for axis, extent in enumerate(self.shape):
            along = Placement(
                Shard(0, role.cut) if isinstance(role, Shard) and role.axis == axis else REPLICATED
                for role in self.placement
            )
            held = torch.arange(extent, device="cpu")[along.local_slices([extent], device)].tolist()
            starts = [k for k, at in enumerate(held) if k == 0 or held[k - 1] != at - 1]
            runs.append([(held[a], slice(a, b)) for a, b in zip(starts, [*starts[1:], len(held)])])
        boxes = (zip(*box) for box in itertools.product(*runs))
        return {torch.Size(corner): self._local_tensor[slices] for corner, slices in boxes}

    def _holding(self, part: torch.Tensor) -> SegmentedDTensor:
        return self.of(part, self.shape, self.placement, self.device_mesh)

    def _part_of(self, other: DTensor) -> torch.Tensor:
        """What this rank would hold of `other`, if that were placed like this tensor."""
        if other.placements == self.placements and not getattr(other, "_viewed", None):
            return other._local_tensor
        return _own_part(other.full_tensor(), self.placement, self.device_mesh)

    def _store(self, whole: DTensor) -> None:
        """`whole` came from `_gathered`, and has been written to."""
        tensor, values = self._viewed or (self, whole.full_tensor())
        tensor._local_tensor.copy_(_own_part(values, tensor.placement, tensor.device_mesh))

    def _gathered(self, needs_values: bool = True) -> DTensor:
        mesh, placement, part = self.device_mesh, self.placement, self._local_tensor
        if placement.is_whole:
            if self._viewed and needs_values:
                tensor, whole = self._viewed
                whole.data.copy_(tensor._gathered()._local_tensor)
            return DTensor(part, self._spec, requires_grad=False)
        counts = [size if isinstance(r, Shard) else 1 for r, size in zip(placement, mesh.shape)]
        devices = list(itertools.product(*map(range, counts)))
        shapes = [placement.local_shape(self.shape, device) for device in devices]
        row = part.new_zeros(1, max(map(math.prod, shapes)))
        row[0, : part.numel()] = part.flatten()
        by_row = [distributed.Shard(0) if type(p) is SegmentShard else p for p in self.placements]
        rows = DTensor.from_local(row, mesh, by_row).full_tensor()
        whole = part.new_empty(self.shape)
        for device, shape, row in zip(devices, shapes, rows):
            whole[placement.local_slices(self.shape, device)] = row[: math.prod(shape)].view(shape)
        return DTensor.from_local(whole, mesh)

    def _reordered(self) -> DTensor:
        """The same elements in another order, with no communication."""
        placements = [
            distributed.Shard(each.role.axis) if isinstance(each, SegmentShard) else each
            for each in self.placements
        ]
        layout: Any = {"shape": self.shape, "stride": self.stride()}
        return DTensor.from_local(self._local_tensor, self.device_mesh, placements, **layout)


optimizer._foreach_supported_types.append(SegmentedDTensor)
_foreach_utils._foreach_supported_types.append(SegmentedDTensor)
torch.serialization.add_safe_globals([SegmentedDTensor, SegmentShard, Shard, Cut, Segments])


def segment_placements(placement: Placement) -> tuple[distributed.Placement, ...]:
    uncut = {REPLICATED: distributed.Replicate(), PARTIAL: distributed.Partial()}
    return tuple(SegmentShard(r) if isinstance(r, Shard) else uncut[r] for r in placement)


def is_dispatched(mesh: DeviceMesh) -> bool:
    """Some versions of PyTorch bypass a subclass of DTensor."""
    whole = Placement([REPLICATED] * mesh.ndim)
    return type(SegmentedDTensor.of(torch.ones(1), [1], whole, mesh).detach()) is SegmentedDTensor


def _role(placement: distributed.Placement) -> Role:
    if isinstance(placement, SegmentShard):
        return placement.role
    return PARTIAL if placement.is_partial() else REPLICATED


def _as_segmented(plain: DTensor, viewed: Any = None) -> SegmentedDTensor:
    made = SegmentedDTensor(plain._local_tensor, plain._spec, requires_grad=plain.requires_grad)
    if viewed:
        made._viewed = viewed
    return made


def _own_part(whole: torch.Tensor, placement: Placement, mesh: DeviceMesh) -> torch.Tensor:
    device = _device_in(mesh)
    part = whole[placement.local_slices(whole.shape, device)]
    is_later_term = any(role is PARTIAL and at for role, at in zip(placement, device))
    return part.new_zeros(part.shape) if is_later_term else part.clone().contiguous()


def _device_in(mesh: DeviceMesh) -> tuple[int, ...]:
    return tuple(mesh.get_coordinate() or ())


def _apply(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    ours = [tensor for tensor in tensors if isinstance(tensor, SegmentedDTensor)]
    if not ours:
        return func(*args, **kwargs)
    parameters, name, first = func._schema.arguments, func.overloadpacket.__name__, ours[0]
    given = dict(zip((each.name for each in parameters), args)) | kwargs
    targets = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
    written = [leaf for leaf in tree_leaves(targets) if leaf is not None]
    if torch.Tag.inplace_view in func.tags:
        raise ShardingError(
            f"{func} would change the shape of a tensor that is cut by segments.\n"
            "Use the operator that makes a new tensor."
        )
    if first.placement.is_whole:
        return _on_whole_tensors(func, args, kwargs, ours, written)
    if name.startswith("new_") and list(args[1]) != list(first.shape):
        return DTensor.from_local(func(first._local_tensor, *args[1:], **kwargs), first.device_mesh)
    if name in ("new_empty", "new_empty_strided", "new_zeros"):
        return first._holding(torch.zeros_like(first._local_tensor, dtype=kwargs.get("dtype")))
    if func is torch.ops.aten.view.default and list(args[1]) == list(first.shape):
        return first._holding(first._local_tensor)
    if name in _IN_ANY_ORDER and not given.get("dim"):
        args, kwargs = tree_map_only(SegmentedDTensor, SegmentedDTensor._reordered, (args, kwargs))
        return func(*args, **kwargs)
    is_elementwise = torch.Tag.pointwise in func.tags or name in _ELEMENTWISE
    is_elementwise |= name.startswith(_ON_LISTS)
    if PARTIAL in first.placement:
        is_elementwise = name in _KEEPS_SUMS and all(type(arg) is type(first) for arg in args)
    if (
        is_elementwise
        and all(not t.ndim or (isinstance(t, DTensor) and t.shape == first.shape) for t in tensors)
        and all(getattr(tensor, "placements", None) == first.placements for tensor in written)
    ):
        args, kwargs = tree_map_only(
            DTensor, lambda t: first._part_of(t) if t.ndim else t.full_tensor(), (args, kwargs)
        )
        result = func(*args, **kwargs)
        if written and result is not None:
            return written[0] if len(written) == 1 else tuple(written)
        return tree_map_only(torch.Tensor, first._holding, result)
    return _on_whole_tensors(func, args, kwargs, ours, written)


def _on_whole_tensors(
    func: OpOverload,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    ours: Sequence[SegmentedDTensor],
    written: Sequence[torch.Tensor],
) -> Any:
    distinct = {id(tensor): tensor for tensor in ours}
    wholes = {key: each._gathered(not func.is_view) for key, each in distinct.items()}
    args, kwargs = tree_map_only(SegmentedDTensor, lambda t: wholes[id(t)], (args, kwargs))
    result, originals = func(*args, **kwargs), {}
    for tensor in written:
        if isinstance(tensor, SegmentedDTensor):
            tensor._store(wholes[id(tensor)])
            originals[id(wholes[id(tensor)])] = tensor
    if func.is_view:
        viewed = ours[0]._viewed or (ours[0], wholes[id(ours[0])]._local_tensor)
        return tree_map_only(DTensor, lambda view: _as_segmented(view, viewed), result)
    return tree_map_only(DTensor, lambda t: originals.get(id(t), t), result)


def _converted(tensor: DTensor, result: torch.Tensor, back: Callable[[Any], Any]) -> torch.Tensor:
    """`result` holds the tensor's values in another form, and `back` undoes that for a gradient."""
    return _Conversion.apply(tensor, [result], back)  # type: ignore[no-untyped-call,no-any-return]


class _Conversion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor, results: list[torch.Tensor], back: Any) -> torch.Tensor:
        ctx.back = back
        return results[0]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return ctx.back(*gradients), None, None
