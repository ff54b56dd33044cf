"""SSD's default boxes."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, sqrt

import torch
from torch import Tensor

from torchdag import limits
from torchdag.layers.base import Context, Layer, Shape, require
from torchdag.layers.options import as_tuple, check_optional_ints, real_number
from torchdag.layers.registry import register_layer

_POSITIVE_LISTS = ("min_size", "max_size", "aspect_ratio", "variance", "width", "height")


@register_layer
class PriorBox(Layer):
    """Boxes around each cell of a feature map, as fractions of an image. It reads only its bottoms' shapes.

    The top is (1, 2, 4 * boxes): xmin, ymin, xmax and ymax of each box, and then their variances.
    """

    min_size: float | tuple[float, ...] = ()
    max_size: float | tuple[float, ...] = ()
    aspect_ratio: float | tuple[float, ...] = ()
    flip: bool = True
    clip: bool = False
    variance: float | tuple[float, ...] = ()
    img_size: int | None = None
    img_h: int | None = None
    img_w: int | None = None
    step: float | None = None
    step_h: float | None = None
    step_w: float | None = None
    offset: float | None = None  # 0.5
    offset_h: float | tuple[float, ...] = ()
    offset_w: float | tuple[float, ...] = ()
    width: float | tuple[float, ...] = ()
    height: float | tuple[float, ...] = ()

    bottom_count = (2, 2)

    def __post_init__(self) -> None:
        for name in (*_POSITIVE_LISTS, "offset_h", "offset_w"):
            object.__setattr__(self, name, tuple(real_number(name, value) for value in as_tuple(getattr(self, name))))
            limits.PRIORS.check(len(getattr(self, name)), name)
        for name in ("step", "step_h", "step_w", "offset"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, real_number(name, getattr(self, name)))
        check_optional_ints(self, "img_size", "img_h", "img_w", least=1)
        for name in (*_POSITIVE_LISTS, "step", "step_h", "step_w"):
            for value in self._values(name):
                require(0 < value < inf, f"{name} must be above 0 and finite, not {value}.")

        self._check_pair("img_h", "img_w", instead_of=["img_size"])
        self._check_pair("step_h", "step_w", instead_of=["step"])
        self._check_pair("offset_h", "offset_w", instead_of=["offset"])
        self._check_pair("height", "width", instead_of=["min_size", "max_size", "aspect_ratio"])
        require(self.min_size or self.width, "give min_size, or width and height.")
        if self.max_size:
            self._check_pair("min_size", "max_size")
        for least, most in zip(self._values("min_size"), self._values("max_size"), strict=False):
            require(most > least, f"max_size {most} must be above min_size {least}.")
        variances = len(self._values("variance"))
        require(variances in (0, 1, 4), f"variance has {variances} values; give 1 or 4.")

    def _values(self, name: str) -> tuple[float, ...]:
        return () if getattr(self, name) is None else as_tuple(getattr(self, name))

    def _check_pair(self, first: str, second: str, instead_of: Sequence[str] = ()) -> None:
        counts = len(self._values(first)), len(self._values(second))
        require(counts[0] == counts[1], f"{first} has {counts[0]} values and {second} {counts[1]}; give as many.")
        for name in instead_of:
            require(not (counts[0] and self._values(name)), f"give {name} or {first} and {second}, not both.")

    def aspect_ratios(self) -> list[float]:
        """The ratios other than 1, without repeats, each followed by its inverse if `flip` is set."""
        ratios: list[float] = []
        for ratio in self._values("aspect_ratio"):
            if all(abs(ratio - known) >= 1e-6 for known in (1, *ratios)):
                ratios += [ratio, 1 / ratio] if self.flip else [ratio]
        return ratios

    def box_sizes(self) -> list[tuple[float, float]]:
        """The width and height, in pixels, of each box around one centre."""
        sizes = list(zip(self._values("width"), self._values("height"), strict=True))
        for index, side in enumerate(self._values("min_size")):
            sizes.append((side, side))
            if self.max_size:
                middle = sqrt(side * self._values("max_size")[index])
                sizes.append((middle, middle))
            sizes += [(side * sqrt(ratio), side / sqrt(ratio)) for ratio in self.aspect_ratios()]
        return sizes

    def centres(self) -> list[tuple[float, float]]:
        """The x and y of each centre within a cell, as fractions of the step."""
        offset = 0.5 if self.offset is None else self.offset
        return list(zip(self._values("offset_w"), self._values("offset_h"), strict=True)) or [(offset, offset)]

    def priors(self, features: Shape, image: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
        """The top for bottoms of these shapes. Boxes run by row, column, size and centre."""
        rows, columns = features[2:]
        width, height = self.img_w or self.img_size or image[3], self.img_h or self.img_size or image[2]
        xs = self._edges(0, columns, self.step_w or self.step or width / columns, width, device)
        ys = self._edges(1, rows, self.step_h or self.step or height / rows, height, device)
        top = torch.empty((2, rows, columns, xs.shape[1], 4), dtype=dtype, device=device)
        top[0, ..., 0::2] = xs
        top[0, ..., 1::2] = ys.unsqueeze(1)
        top[1] = torch.tensor(self._values("variance") or 0.1, dtype=dtype, device=device)
        return top.view(1, 2, -1)

    def _edges(self, axis: int, cells: int, step: float, extent: int, device: torch.device) -> Tensor:
        """Where the boxes start and end along x or y, as fractions of the image: (cells, boxes of a cell, 2)."""
        boxes = [(centre[axis], size[axis] / 2) for size in self.box_sizes() for centre in self.centres()]
        offsets = torch.tensor([[offset] for offset, _ in boxes], dtype=torch.float64, device=device)
        halves = torch.tensor([[-half, half] for _, half in boxes], dtype=torch.float64, device=device)
        centres = (torch.arange(cells, dtype=torch.float64, device=device).view(-1, 1, 1) + offsets) * step
        edges = (centres + halves) / extent
        return edges.clamp(0, 1) if self.clip else edges

    def differentiable(self, bottom: int) -> bool:
        return False

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        require(
            all(len(shape) == 4 and 0 not in shape[2:] for shape in bottoms),
            "it needs a feature map and an image, each with 4 axes.",
        )
        return [(1, 2, 4 * bottoms[0][2] * bottoms[0][3] * len(self.box_sizes()) * len(self.centres()))]

    def forward(self, ctx: Context, features: Tensor, image: Tensor) -> Tensor:
        return self.priors(ctx.bottom_shapes[0], ctx.bottom_shapes[1], ctx.dtype, ctx.device)


@register_layer
class PriorBoxClustered(PriorBox):
    """The name in Intel's models for a PriorBox whose boxes are given by `width` and `height`."""

    def __post_init__(self) -> None:
        require(self._values("width"), "give a width and a height for each box.")
        super().__post_init__()
