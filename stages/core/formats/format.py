"""A format: one object that answers for its grids, bytes, refusals, writer and runtime.

Its parts are modules, which are imported only when a stage asks for them. A stage names those that
it uses in `PARTS`, and only their code, parameters and libraries go into its key. This file imports
no torch.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel

    from stages.core.data.examples import Examples
    from stages.core.data.served import Served
    from stages.core.model.streaming import Replacements
    from stages.core.pipeline.settings import Params
    from stages.core.quant.artifact import QuantizedModel
    from stages.core.quant.grid import Grid
    from stages.core.quant.inventory import Inventory
    from stages.core.quant.planning import Menu
    from stages.core.quant.settings import Compress

Sizes = dict[str, Any]  # JSON values that only the format itself reads


class Limits(Protocol):
    """Refuses what the format cannot hold, before any costly stage."""

    def require_family(self, entry: Format, checkpoint: Path) -> None:
        """It may read only the checkpoint's config, which Transformers may be unable to."""

    def require(self, entry: Format, p: Params, skeleton: PreTrainedModel, served: Served) -> None:
        """Returns if this model can be written with these parameters."""


class Preparer(Protocol):
    """Does once what no rounding can change."""

    def prepare(self, entry: Format, p: Params, folder: Path, served: Served) -> Sizes:
        """Returns what the menu needs to count bytes. It may leave more in `folder`."""


class Grids(Protocol):
    """Which grids each weight may have, and what they cost in bytes."""

    def menu(
        self, entry: Format, p: Params, model: PreTrainedModel, inventory: Inventory, sizes: Sizes
    ) -> Menu:
        """Returns the planner's choices. It needs only the model's shapes."""

    def grid(self, fields: dict[str, Any]) -> Grid[Any]:
        """Returns the grid that a manifest describes."""


class Export(NamedTuple):
    """The files of one state of one entry, and what they were made from."""

    entry: Format
    folder: Path
    prepared: Path  # what `Preparer.prepare` left
    served: Served


class Writer(Protocol):
    """Writes the files that the format's runtime opens."""

    def write(
        self,
        export: Export,
        p: Params,
        quantized: QuantizedModel,
        examples: Examples,
        device: torch.device,
    ) -> dict[str, Any]:
        """Returns notes for the card. It may check its work on `examples`, using `device`.

        Among them, `written` names the model's weights, or modules, that the files hold.
        """


class Reader(Protocol):
    """Reads the files back, so that what is scored is what ships."""

    def weights(self, export: Export, model: PreTrainedModel, device: torch.device) -> Replacements:
        """Returns the means to compute the weights of the mapped `model` as the files hold them.

        Codes are unpacked on `device`.
        """

    def size_bytes(self, export: Export) -> int:
        """Returns the size that a budget bounds."""


class Activations(Protocol):
    """For a format whose runtime rounds the layers' inputs too."""

    def round_inputs(self, export: Export, model: PreTrainedModel) -> None:
        """Makes the mapped `model` round them as the files say."""


class Running(Protocol):
    """An export that is open in its runtime."""

    model: Any  # with Transformers' `generate`

    def logit_chunks(self, tokens: torch.Tensor, size: int) -> Iterator[torch.Tensor]:
        """Yields the logits of [batch, length], for at most `size` positions at a time."""


class Runtime(Protocol):
    """The program that serves the format, if that is sure to be installed with Quantmill."""

    def load(self, export: Export, p: Params) -> Running:
        """Opens the export."""


class Timer(Protocol):
    """Times an export in such a runtime."""

    def speed(self, export: Export, p: Params, text: Examples) -> dict[str, Any]:
        """Returns the `metrics`, beside the conditions under which they hold."""


class Part(NamedTuple):
    """A module, and the parameters that it reads."""

    module: str
    parameters: str = ""


# What an entry reads if its weights follow `compress.*`.
COMPRESS = (
    "compress.mode compress.group_size compress.size_mb compress.embedding_bits "
    "compress.keep_8bit compress.fused_alike compress.init"
)


@dataclass(frozen=True)
class Format:
    """One entry of `export.formats`."""

    name: str  # as the user wrote it
    served_by: str
    folder: Path  # from which users take it
    card: str  # the template of that folder's card
    parts: Mapping[str, Part]
    package: str | None = None  # an optional one that it needs
    # Its weights are on even grids that `compress.*` sets, and so can learn through the quantizers.
    follows_compress: bool = True
    variant: str | None = None  # which of the format's kinds it is
    size_mb: float | None = None  # that its own name asks for
    takes_budget: bool = True  # `compress.size_mb` bounds it
    # Entries that share a folder have these files under other names. The first has them under both.
    renamed: Mapping[str, str] = field(default_factory=dict)
    sized_by_shapes: bool = False  # Its menu's bytes are near even without the prepared sizes.
    narrows_vectors: bool = False  # Its files hold norms and biases in the checkpoint's dtype.
    # The factor on the gates' default KL, if the bits of its weights do not tell what to expect.
    kl_factor: float | None = None
    finer: str = ""  # what to list in its place for more fidelity, if not a larger type or size

    def budget_mb(self, compress: Compress) -> float | None:
        """Returns the most that its weights may take, if anything bounds them."""
        return compress.size_mb if self.takes_budget else self.size_mb

    @property
    def limits(self) -> Limits:
        return cast(Limits, self._part("limits"))

    @property
    def preparer(self) -> Preparer | None:
        return cast(Preparer | None, self._part("preparer"))

    @property
    def grids(self) -> Grids:
        return cast(Grids, self._part("grids"))

    @property
    def writer(self) -> Writer:
        return cast(Writer, self._part("writer"))

    @property
    def reader(self) -> Reader:
        return cast(Reader, self._part("reader"))

    @property
    def activations(self) -> Activations | None:
        return cast(Activations | None, self._part("activations"))

    @property
    def runtime(self) -> Runtime | None:
        return cast(Runtime | None, self._part("runtime"))

    @property
    def timer(self) -> Timer | None:
        return cast(Timer | None, self._part("timer"))

    def _part(self, role: str) -> object:
        return import_module(self.parts[role].module) if role in self.parts else None
