"""A part of a checkpoint, such as one layer's attention, from which tensors are taken under their GGUF names."""

from dataclasses import dataclass, replace

from vkinfer.files.checkpoint.reader import Checkpoint, Json, Weight

Weights = dict[str, Weight]


@dataclass(frozen=True)
class Module:
    """The tensors whose names begin with `path`. `layer / "mlp"` is a part of `layer`."""

    checkpoint: Checkpoint
    path: str
    centred_norms: bool = False
    """Gemma and the newer Qwens store a norm's weights less 1."""

    def __truediv__(self, name: str | int) -> "Module":
        return replace(self, path=f"{self.path}.{name}")

    def __contains__(self, name: str) -> bool:
        return f"{self.path}.{name}" in self.checkpoint.weights

    @property
    def config(self) -> Json:
        return self.checkpoint.config

    @property
    def width(self) -> int:
        return int(self.config["hidden_size"])

    def weight(self, name: str, *shape: int) -> Weight:
        return self.checkpoint.weight(f"{self.path}.{name}", *shape)

    def linear(self, name: str, source: str, rows: int, columns: int, bias: bool = False) -> Weights:
        weights = {f"{name}.weight": self.weight(f"{source}.weight", rows, columns)}
        return weights | ({f"{name}.bias": self.weight(f"{source}.bias", rows)} if bias else {})

    def norm(self, name: str, source: str, width: int = 0) -> Weights:
        weight = self.weight(f"{source}.weight", width or self.width)
        return {f"{name}.weight": weight.map(lambda values: values + 1) if self.centred_norms else weight}

    def convolution(self, name: str, source: str, channels: int, taps: int) -> Weights:
        """A convolution of each channel by itself."""
        return {f"{name}.weight": self.weight(f"{source}.weight", channels, 1, taps).reshaped(channels, taps)}


def prefixed(prefix: str, weights: Weights) -> Weights:
    return {f"{prefix}{name}": weight for name, weight in weights.items()}
