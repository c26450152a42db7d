"""What a step does with its encoder's outputs: which of them reach the loss, and which feed a head outside it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric

from pmh_lightning._batches.nested import tensors_in
from pmh_lightning._engine.discovery.names import EMBEDDINGS
from pmh_lightning._engine.layers.sharding import is_sharded
from pmh_lightning._engine.plan import Encoder

#: A tensor in autograd's graph: the operation that made it, and its place among that operation's results.
_Edge = tuple[Any, int]


@dataclass(frozen=True)
class Usage:
    """The paths of the outputs that the step itself computes the loss from, and of those that it gives to a head."""

    in_loss: frozenset[str]
    in_head: frozenset[str]


class Outputs:
    """The outputs of every call of the encoder in one step."""

    def __init__(self) -> None:
        #: The first candidate that the step has called in a way that it can learn from.
        self.encoder: Encoder | None = None
        self._paths: dict[_Edge, set[str]] = {}
        self._is_inside = False

    def watch(self, candidate: Encoder, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        first_input = next((x for _, x in tensors_in((args, kwargs))), None)
        is_other = self._is_inside or self.encoder not in (None, candidate)
        if is_other or first_input is None or not candidate.can_learn(first_input):
            return method(*args, **kwargs)
        self.encoder, self._is_inside = candidate, True
        try:
            output = method(*args, **kwargs)
        finally:
            self._is_inside = False
        for path, x in tensors_in(output):
            if x.grad_fn is not None:
                self._paths.setdefault((x.grad_fn, x.output_nr), set()).add(path)
        return output

    def usage(self, loss: Tensor, model: nn.Module) -> Usage | None:
        """None if no output reaches the loss, as when the encoder stores its results instead of returning them."""
        assert self.encoder is not None
        heads = modules_outside(model, self.encoder, {p for p in model.parameters() if p.requires_grad})
        head_weights = {p for head in heads for p in head.parameters() if p.ndim > 1}
        outputs: dict[Any, set[str]] = {}
        has_weight: dict[Any, bool] = {}
        in_head: set[str] = set()

        def behind(edge: _Edge) -> set[str]:
            return self._paths.get(edge) or outputs.get(edge[0], set())

        for node in self._parents_first((loss.grad_fn, loss.output_nr)):
            edges = [edge for edge in node.next_functions if edge[0] is not None]
            outputs[node] = set().union(*map(behind, edges))
            meets_weight = any(has_weight.get(edge[0]) and not behind(edge) for edge in edges)
            has_weight[node] = meets_weight or getattr(node, "variable", None) in head_weights
            if meets_weight:
                in_head |= outputs[node]
        in_loss = behind((loss.grad_fn, loss.output_nr))
        return Usage(frozenset(in_loss), frozenset(in_head)) if in_loss else None

    def _parents_first(self, start: _Edge) -> list[Any]:
        """The operations between the outputs and ``start``. A long graph would overflow a recursion."""
        order, seen, pending = [], set(), [(start, False)]
        while pending:
            edge, is_done = pending.pop()
            if is_done:
                order.append(edge[0])
            elif edge[0] is not None and edge[0] not in seen and edge not in self._paths:
                seen.add(edge[0])
                pending.append((edge, True))
                pending.extend((parent, False) for parent in edge[0].next_functions)
        return order


def modules_outside(model: nn.Module, encoder: Encoder, trainable: set[nn.Parameter]) -> list[nn.Module]:
    """The submodules beside the encoder that learn a weight matrix, and so may be its head. Copies of it are not."""
    own = list(encoder.module.parameters())
    shapes = [p.shape for p in own]
    learned = (trainable or set(model.parameters())) - set(own)
    if is_sharded(model):  # FSDP may have swapped them since the step began
        learned = {p for p in model.parameters() if p.requires_grad} - set(own)

    def search(parent: nn.Module) -> Iterator[nn.Module]:
        for module in parent.children():
            parameters = list(module.parameters())
            is_copy = len(own) > 2 and [p.shape for p in parameters] == shapes  # a teacher, or a moving average
            if module is encoder.module or isinstance(module, Metric | EMBEDDINGS) or is_copy:
                continue
            if any(inner is encoder.module for inner in module.modules()):
                yield from search(module)
            elif any(p.ndim > 1 and p in learned for p in parameters):
                yield module

    return [] if model is encoder.module else list(search(model))
