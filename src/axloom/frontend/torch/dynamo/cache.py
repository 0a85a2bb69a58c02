"""Keeps what one of Dynamo's graphs compiled to, so that another process need not trace it again.

An entry holds AOTAutograd's own cache entry, which describes its runtime wrappers, together with
axloom's compiled passes. The key and the files are axloom's own, since PyTorch's key hashes all of
its source but covers neither source lines nor annotations, and its folder is Inductor's.

The key is an allow-list. A graph with anything that it cannot describe is not cached here.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch._functorch._aot_autograd import autograd_cache, descriptors, functional_utils, schemas
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.amp import autocast_mode
from torch.fx import GraphModule, Node

from axloom.frontend.torch.aten.nodes import graphs_in, nodes_in, weight_positions
from axloom.frontend.torch.aten.patches import function_aliases
from axloom.frontend.torch.aten.storage import name_of_target, torch_settings
from axloom.frontend.torch.dynamo.eager import CallChecks
from axloom.frontend.torch.translation.calling import BoxedCall, Translation
from axloom.ir import codec
from axloom.ir.codec import Unstorable
from axloom.options import Options
from axloom.runtime.cache import cache_key, found, keep

_PURE_HIGHER_ORDER = """
    autograd_function_apply tag_activation_checkpoint cond while_loop map_impl scan associative_scan
""".split()  # noqa: SIM905
"""The higher-order operators whose arguments and bodies say all that they do."""
_NOT_KEYED = """
    example_value grapharg stack_trace nn_module_stack source_fn_stack creation_timestamp seq_nr
    unbacked_bindings dynamo_compile_id backend_id dynamo_flat_name_to_original_fqn
""".split()  # noqa: SIM905
"""Metadata of nodes and graphs that only serves debugging, or that the key covers another way."""


@dataclass(frozen=True)
class StoredPass:
    translation: Translation
    """Its graph has inputs and outputs, but no nodes."""
    device: torch.device
    replays: bool
    program: bytes
    """From `pipeline.stored` if `is_compiled`, and otherwise the encoded graph."""
    is_compiled: bool


@dataclass(frozen=True)
class StoredGraph:
    """All that is needed to call one of Dynamo's graphs, apart from that graph itself."""

    options: Options
    checks: CallChecks
    passes: tuple[StoredPass, ...]
    """The forward pass, and in training the backward pass."""
    wrappers: tuple[Any, ...] | None
    """From `wrappers_of`. None if the forward pass is called directly."""
    backward_aten: bytes | None
    """The encoded ATen graph, for the backward calls that run in eager."""
    guards: str | None = None
    """A Python expression of the symbolic sizes, which held when the graph was compiled."""


class CacheSlot:
    """The place in the cache for one graph. Make it before tracing, which changes the graph."""

    def __init__(self, module: GraphModule, examples: Sequence[Any], *settings: object) -> None:
        """Raises `Unstorable` if no key can describe the graph."""
        self._context = context = TracingContext.try_get()
        modes = torch._C._len_torch_dispatch_stack() + torch._C._len_torch_function_stack()
        is_transformed = modes or torch._C._functorch.peek_interpreter_stack()
        if not context or context.fakify_first_call or is_transformed:
            raise Unstorable("it is compiled outside Dynamo, or inside a transform or a mode")
        if not autograd_cache.should_use_local_autograd_cache():
            raise Unstorable("PyTorch's caches are switched off")
        self._env = cast(Any, context.fake_mode).shape_env
        self._sizes = [each for each in examples if isinstance(each, torch.SymInt)]
        self._known_before, self._guard_count = self._known_of_sizes(), len(self._env.guards)
        self.held = [tensor for _, tensor in _held_tensors(module)]
        inputs = _described_inputs(module, examples)
        parts = (
            module,
            _metadata(module, self.held),
            inputs,
            self._known_before,
            torch_settings(),
            function_aliases(),
            settings,
        )
        self._key = cache_key(
            "PyTorch graph", hashlib.sha256(codec.dumps(parts, self.held)).digest()
        )

    def find(self) -> StoredGraph | None:
        """The entry whose guards hold. Each one that fails leads on to the key of the next."""
        examples = [size.node.hint for size in self._sizes]
        while (data := found(self._key)) is not None:
            stored: StoredGraph = codec.loads(data)
            if not stored.guards or self._env.evaluate_guards_expression(stored.guards, examples):
                return stored
            self._key = cache_key(self._key, stored.guards)
        return None

    def add_guards(self, stored: StoredGraph) -> None:
        """Evaluating the guards on symbolic sizes adds them to Dynamo's."""
        if stored.guards:
            holds = bool(self._env.evaluate_guards_expression(stored.guards, self._sizes))
            assert holds

    def keep(self, stored: StoredGraph) -> None:
        """Raises `Unstorable` if tracing has added guards that `add_guards` could not repeat."""
        given, added = (
            {size.node._expr for size in self._sizes},
            self._env.guards[self._guard_count :],
        )
        if any(guard.expr.free_symbols - given for guard in added):
            raise Unstorable("it has a guard on a number that is not among its arguments")
        if self._context and self._context.guards_context.aotautograd_guards:
            raise Unstorable("it has a guard on how its arguments overlap")
        if self._known_of_sizes() != self._known_before:
            # AOTAutograd's own expression omits the guards on symbols that were later replaced.
            guards = self._env.produce_guards_expression(self._sizes, guards=added)
            stored = replace(stored, guards=guards)
        keep(self._key, codec.dumps(stored))

    def _known_of_sizes(self) -> tuple[Any, ...]:
        """What PyTorch knows of the symbols. Tracing relies on that without adding a guard."""
        env = self._env
        checks = [check for each in env.deferred_runtime_asserts.values() for check in each]
        facts = [str(each.expr) for each in (*env.guards, *checks)]
        facts += map(str, (*env.var_to_range.items(), *env.replacements.items()))
        return str(env.settings), *sorted(facts)


def _held_tensors(module: GraphModule) -> list[tuple[str, torch.Tensor]]:
    """The tensors that the graph holds as attributes, as that of an optimiser's step does.

    AOTAutograd passes them as arguments, in this order, ahead of the others.
    """
    named = module.named_parameters, module.named_buffers
    return [pair for each in named for pair in each(remove_duplicate=False)]


def _metadata(module: GraphModule, tensors: Sequence[torch.Tensor]) -> list[Any]:
    """The annotations of the graph and its nodes. Raises `Unstorable` for an unknown operation."""
    if hasattr(module, "saved_tensors_hooks_pack_0"):
        raise Unstorable("it has saved-tensor hooks")
    for node in nodes_in(module):
        _require_known(node, tensors)
    holders: list[Any] = [*graphs_in(module), *nodes_in(module)]
    return [tuple(item for item in h.meta.items() if item[0] not in _NOT_KEYED) for h in holders]


def _require_known(node: Node, tensors: Sequence[torch.Tensor]) -> None:
    """What a custom operator or a loop kernel traces to depends on code that the key lacks."""
    target = node.target
    if node.op == "get_attr":
        held = operator.attrgetter(str(target))(node.graph.owning_module)
        is_known = isinstance(held, GraphModule) or any(held is each for each in tensors)
    elif isinstance(target, OpOverload | OpOverloadPacket):
        is_known = str(target).startswith(("aten.", "prims."))
    elif isinstance(target, HigherOrderOperator):
        is_known = target.name() in _PURE_HIGHER_ORDER
    elif target in (autocast_mode._enter_autocast, autocast_mode._exit_autocast):
        is_known = True
    else:
        try:
            autograd_cache.check_node_safe(node)
        except autograd_cache.BypassAOTAutogradCache as refusal:
            raise Unstorable(f"it uses {target}, which the key cannot describe") from refusal
        is_known = node.op != "call_method" or bool(_method(getattr(torch.Tensor, str(target))))
    if not is_known:
        raise Unstorable(f"it uses {target}, which the key cannot describe")


_method = functools.cache(name_of_target)


def _described_inputs(module: GraphModule, examples: Sequence[Any]) -> list[Any]:
    storages: dict[int, int] = {}
    described: list[Any] = [weight_positions(module, examples)]
    attributes = {node.target: node for node in module.graph.nodes if node.op == "get_attr"}
    held = [(attributes[name], tensor) for name, tensor in _held_tensors(module)]
    for node, real in [
        *held,
        *zip(module.graph.find_nodes(op="placeholder"), examples, strict=True),
    ]:
        if isinstance(real, torch.SymInt):
            described.append(_described_size(real))
            continue
        is_plain = type(real) in (torch.Tensor, torch.nn.Parameter) and not real.is_nested
        if not is_plain or real.layout is not torch.strided or real.is_quantized:
            raise Unstorable(f"it takes a {type(real).__name__} that is not a plain tensor")
        fake = node.meta["example_value"]  # As the graph leaves it, whereas `real` is as it starts.
        if [_example(n) for n in _geometry(fake)] != [*_geometry(real)]:
            raise Unstorable("it changes the shape or strides of an argument")
        base = () if fake._base is None else _geometry(fake._base)
        sizes = _geometry(fake), base, [fake.untyped_storage().nbytes()]
        flags = real.requires_grad, real.is_leaf, real.is_inference(), real._is_zerotensor()
        described += (
            (type(real), real.dtype, real.device, real.is_conj(), real.is_neg(), *flags),
            tuple(tuple(map(_described_size, each)) for each in sizes),
            real.is_leaf and real.requires_grad and getattr(real, "grad_dtype", real.dtype),
            real._base is not None and (real._base.requires_grad, real._base.is_leaf),
            storages.setdefault(real.untyped_storage()._cdata, len(storages)),
        )
    return described


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    return *tensor.shape, *tensor.stride(), tensor.storage_offset()


def _example(size: int | torch.SymInt) -> Any:
    return size if isinstance(size, int) else size.node.hint


def _described_size(size: int | torch.SymInt) -> int | str:
    """Code is right for any value of a symbol, but is planned for its example value.

    So the key holds that value to within a factor of four.
    """
    if isinstance(size, int):
        return size
    expr = size.node.expr
    return f"{expr} near 4**{_example(size).bit_length() // 2}" if expr.is_Symbol else str(expr)


def wrappers_of(entry: Any) -> tuple[Any, ...]:
    """AOTAutograd's cache entry, without its compiled code and what only serves its logs."""
    if any(getattr(each, "needs_post_compile", True) for each in entry.dispatch_wrappers):
        raise Unstorable("AOTAutograd has merged arguments that share memory")
    for name in [name for name in vars(entry) if name.endswith("_str")]:
        setattr(entry, name, None)  # The printed graphs would stay in memory with the entry.
    config = replace(entry.sanitized_aot_config, aot_autograd_arg_pos_to_source=None)
    fields = {**vars(entry), "sanitized_aot_config": config, "dispatch_wrappers": []}
    fields |= dict.fromkeys(("compiled_fw", "compiled_bw", "serialized_bw_module", "guards_expr"))
    backward = entry.compiled_bw and {**vars(entry.compiled_bw), "result": None}
    return type(entry), fields, backward


def in_wrappers(
    wrappers: tuple[Any, ...],
    held: Sequence[torch.Tensor],
    forward: BoxedCall,
    backward: BoxedCall,
    backward_aten: Callable[[], GraphModule],
) -> BoxedCall:
    """Put AOTAutograd's wrappers around the compiled passes, as a hit in its own cache does."""
    kind, fields, backward_fields = wrappers

    def loadable(run: Any, **more: Any) -> SimpleNamespace:
        run._boxed_call = True
        return SimpleNamespace(load=lambda _: run, post_compile=lambda *_: run, **more)

    entry = kind(**{**fields, "compiled_fw": loadable(forward)})
    if backward_fields:
        entry.compiled_bw = loadable(backward, **backward_fields)
        entry.serialized_bw_module = SimpleNamespace(deserialize=backward_aten)
    wrapped = entry.wrap_post_compile([], entry.sanitized_aot_config, {})
    return lambda args: wrapped([*held, *args])


def _register_record(kind: type) -> None:
    """Store one of AOTAutograd's enums by its member's name, and other classes by attributes."""

    def rebuilt(attributes: dict[str, Any]) -> object:
        record: Any = object.__new__(kind)
        record.__dict__.update(attributes)
        return record

    name = f"{kind.__module__}.{kind.__name__}"
    if issubclass(kind, enum.Enum):
        codec.register(kind, name, lambda member: member.name, kind.__getitem__)
    elif not issubclass(kind, tuple):
        codec.register(kind, name, vars, rebuilt)


for _module in (descriptors, functional_utils, schemas):
    for _kind in vars(_module).values():
        if isinstance(_kind, type) and _kind.__module__ == _module.__name__:
            _register_record(_kind)
# Only tracing compares these, and they hold symbolic sizes.
codec.register(functional_utils.MetadataKey, "MetadataKey", lambda _: None, lambda _: None)
# A `ViewMeta` is one step of the views that make a result from an argument.
if _view_meta := getattr(getattr(torch._C, "_functionalization", None), "ViewMeta", None):
    codec.register(_view_meta, "ViewMeta", lambda v: (type(v), v.as_tuple()), lambda d: d[0](d[1]))
    _mode = torch._C._functionalization.InverseReturnMode  # type: ignore[attr-defined]
    codec.register(_mode, "InverseReturnMode", int, _mode)
