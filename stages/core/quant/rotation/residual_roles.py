"""Which of a model's weights read the residual stream, and which write it."""

from dataclasses import dataclass, replace

from torch import nn
from transformers import PreTrainedModel

from stages.core.errors import UserError

_READERS = {
    "input_layernorm": [f"self_attn.{name}_proj" for name in ("q", "k", "v", "qkv")],
    "post_attention_layernorm": [f"mlp.{name}_proj" for name in ("gate", "up", "gate_up")],
}
_WRITERS = ["self_attn.o_proj", "mlp.down_proj"]
_VALUES = ["self_attn.v_proj", "self_attn.qkv_proj"]
_APART = ["self_attn.q_norm", "self_attn.k_norm"]  # No rotation reaches queries and keys.


@dataclass(frozen=True)
class Role:
    """How a weight or a bias touches the residual stream."""

    reads: bool = False  # its columns lie along the stream
    writes: bool = False  # its rows do
    norm: str | None = None  # the norm through which it reads
    block: int | None = None  # whose value heads it makes or mixes
    value_rows: int = 0  # its last so many rows are value heads; if none, its columns are


@dataclass(frozen=True)
class ResidualRoles:
    """All that a rotation needs to know of a model."""

    roles: dict[str, Role]  # of each parameter that a rotation changes, but for the norms
    width: int
    head_widths: list[int]  # in each block

    @property
    def norms(self) -> list[str]:
        """The names of the norms that are folded into the layers after them."""
        return sorted({role.norm for role in self.roles.values() if role.norm})


def find(model: PreTrainedModel) -> ResidualRoles:
    """Returns the roles, or refuses a model with an unknown weight. It needs no real weights."""
    body, prefix = model.base_model, model.base_model_prefix
    names = {module: name for name, module in model.named_modules()}
    if not hasattr(body, "layers") or not hasattr(body, "norm"):
        raise refusal(model, "it is not laid out as Llama is, with an RMSNorm before each branch")
    head = names[model.get_output_embeddings()]
    roles = {
        f"{names[model.get_input_embeddings()]}.weight": Role(reads=True),
        f"{head}.weight": Role(reads=True, norm=f"{prefix}.norm"),
        f"{head}.bias": Role(),
    }
    head_widths = []
    for index, block in enumerate(body.layers):
        head_widths.append(getattr(getattr(block, "self_attn", None), "head_dim", 0))
        values = head_widths[-1] * getattr(model.config, "num_key_value_heads", 0)
        roles |= _block_roles(f"{prefix}.layers.{index}", index, values)

    present = dict(model.named_parameters(remove_duplicate=False))
    changed = {name: role for name, role in roles.items() if name in present and role != Role()}
    wired = ResidualRoles(changed, model.get_input_embeddings().weight.shape[1], head_widths)
    modules = dict(model.named_modules())
    for norm in wired.norms:
        if not _is_rms_norm(modules.get(norm)):
            raise refusal(model, f"{norm} is no RMSNorm, the only norm that a rotation passes")
    if unknown := sorted(present.keys() - roles.keys() - {f"{n}.weight" for n in wired.norms}):
        raise refusal(model, f"{unknown[0]} cannot be folded into a rotated layer")
    return wired


def refusal(model: PreTrainedModel, reason: str) -> UserError:
    """Returns the error for a model that cannot be rotated."""
    return UserError(
        f"this {model.config.model_type} model cannot be rotated: {reason}. "
        "Set rotate.method to none."
    )


def _block_roles(prefix: str, index: int, value_rows: int) -> dict[str, Role]:
    roles = {f"{layer}.weight": Role() for layer in _APART}
    for norm, layers in _READERS.items():
        for layer in layers:
            bias = Role(block=index, value_rows=value_rows) if layer in _VALUES else Role()
            roles[f"{layer}.bias"] = bias
            roles[f"{layer}.weight"] = replace(bias, reads=True, norm=f"{prefix}.{norm}")
    for layer in _WRITERS:
        roles[f"{layer}.bias"] = Role(writes=True)
        roles[f"{layer}.weight"] = Role(writes=True, block=index if "attn" in layer else None)
    return {f"{prefix}.{name}": role for name, role in roles.items()}


def _is_rms_norm(module: nn.Module | None) -> bool:
    return type(module).__name__.endswith("RMSNorm")
