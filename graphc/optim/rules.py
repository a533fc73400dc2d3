"""The optimizers. Defaults and formulas are PyTorch's."""

# ruff: noqa: RUF009 (LearningRate is a descriptor, not a shared default)

from dataclasses import KW_ONLY, dataclass

import numpy as np

from graphc import ops
from graphc.errors import GraphcError
from graphc.graph.tensor import Tensor
from graphc.optim.optimizer import Context, LearningRate, Optimizer
from graphc.validation import require_decay, require_fraction, require_nonnegative


def _root(z: Tensor, eps: float, inside: bool) -> Tensor:
    return ops.sqrt(z + eps) if inside else ops.sqrt(z) + eps


@dataclass(eq=False)
class SGD(Optimizer):
    """θ -= lr·g. With momentum μ: v = μv + g and θ -= lr·v, or with `nesterov` θ -= lr·(g + μv)."""

    momentum: float = 0.0
    _: KW_ONLY
    nesterov: bool = False
    squares = False

    def check(self) -> None:
        require_fraction(momentum=self.momentum)
        if self.nesterov and not self.momentum:
            raise GraphcError("`nesterov` needs a `momentum` above 0, such as 0.9")

    def ignores_zeros(self) -> bool:
        return type(self).descent is SGD.descent and not self.momentum

    def descent(self, g: Tensor, context: Context) -> Tensor:
        if not self.momentum:
            return context.scalar(context.rate) * g
        v = context.remember("v", lambda v: self.momentum * v + g)
        return context.scalar(context.rate) * (g + self.momentum * v if self.nesterov else v)


@dataclass(eq=False)
class Momentum(Optimizer):
    """The averaged form of momentum: v = βv + (1 - β)g, and θ -= lr·v."""

    beta: float = 0.9
    squares = False

    def check(self) -> None:
        require_decay(beta=self.beta)

    def descent(self, g: Tensor, context: Context) -> Tensor:
        return context.scalar(context.rate) * context.average("v", self.beta, g)


@dataclass(eq=False)
class AdaGrad(Optimizer):
    """Divides by the root of the sum of all squared gradients so far."""

    lr: LearningRate = LearningRate(1e-2)
    _: KW_ONLY
    eps: float = 1e-10
    initial_accumulator_value: float = 0.0
    eps_inside_sqrt: bool = False

    def check(self) -> None:
        require_nonnegative(eps=self.eps, initial_accumulator_value=self.initial_accumulator_value)

    def ignores_zeros(self) -> bool:
        return type(self).descent is AdaGrad.descent and bool(self.eps or self.initial_accumulator_value)

    def descent(self, g: Tensor, context: Context) -> Tensor:
        largest = np.finfo(g.dtype).max  # where the sum stops, since inf would stop the param for good
        z = context.remember("z", lambda z: ops.minimum(z + g * g, largest), self.initial_accumulator_value)
        return context.scalar(context.rate) * g / _root(z, self.eps, self.eps_inside_sqrt)


@dataclass(eq=False)
class Adadelta(Optimizer):
    """Scales the gradient by the ratio of the recent steps' size to the recent gradients'."""

    lr: LearningRate = LearningRate(1.0)
    rho: float = 0.9
    eps: float = 1e-6

    def check(self) -> None:
        require_fraction(rho=self.rho)
        require_nonnegative(eps=self.eps)

    def descent(self, g: Tensor, context: Context) -> Tensor:
        z = context.average("z", self.rho, g * g)
        delta = ops.sqrt(context.recall("u") + self.eps) / ops.sqrt(z + self.eps) * g
        context.average("u", self.rho, delta * delta)
        return context.scalar(context.rate) * delta


@dataclass(eq=False)
class RMSProp(Optimizer):
    """z = αz + (1 - α)g², and θ -= lr·g / (sqrt(z) + ε), or / sqrt(z + ε) with `eps_inside_sqrt`."""

    lr: LearningRate = LearningRate(1e-2)
    alpha: float = 0.99
    eps: float = 1e-8
    _: KW_ONLY
    momentum: float = 0.0
    centered: bool = False
    eps_inside_sqrt: bool = False

    def check(self) -> None:
        require_decay(alpha=self.alpha, momentum=self.momentum)
        require_nonnegative(eps=self.eps)

    def descent(self, g: Tensor, context: Context) -> Tensor:
        z = context.average("z", self.alpha, g * g)
        if self.centered:  # rounding can take the variance of a steady gradient below 0
            z = ops.maximum(z - ops.square(context.average("m", self.alpha, g)), 0)
        scaled = g / _root(z, self.eps, self.eps_inside_sqrt)
        direction = context.remember("v", lambda v: self.momentum * v + scaled) if self.momentum else scaled
        return context.scalar(context.rate) * direction


@dataclass(eq=False)
class _TwoMoments(Optimizer):
    """With `lazy`, a table that is only looked up in moves only in the rows with a gradient, and so do its moments."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    _: KW_ONLY
    lazy: bool = False

    def check(self) -> None:
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise GraphcError(f"`betas` must be a pair, such as (0.9, 0.999), but got {self.betas!r}")
        require_decay(**{"betas[0]": self.betas[0], "betas[1]": self.betas[1]})
        require_nonnegative(eps=self.eps)


@dataclass(eq=False)
class Adam(_TwoMoments):
    """Moving averages m of g and z of g², corrected for starting at 0; θ -= lr·m / (sqrt(z) + ε).

    `eps_inside_sqrt=True, bias_correction=False` gives the plain θ -= lr·m / sqrt(z + ε).
    """

    _: KW_ONLY
    eps_inside_sqrt: bool = False
    bias_correction: bool = True
    amsgrad: bool = False

    def descent(self, g: Tensor, context: Context) -> Tensor:
        (first, second), rate = self.betas, context.rate
        m, recent = context.average("m", first, g), context.average("z", second, g * g)
        z = context.remember("largest", lambda z: ops.maximum(z, recent)) if self.amsgrad else recent
        if self.bias_correction and context.is_lazy:  # SparseAdam's form, in which ε is not corrected
            rate = rate * ops.sqrt(1 - second**context.t) / (1 - first**context.t)
        elif self.bias_correction:
            rate, z = rate / (1 - first**context.t), z * context.scalar(1 / (1 - second**context.t))
        return context.scalar(rate) * m / _root(z, self.eps, self.eps_inside_sqrt)


@dataclass(eq=False)
class AdamW(Adam):
    """Adam whose weight decay shrinks the params directly, by lr·weight_decay."""

    _: KW_ONLY
    weight_decay: float = 0.01
    decoupled = True


@dataclass(eq=False)
class AMSGrad(Adam):
    """Adam that divides by the largest z so far."""

    _: KW_ONLY
    amsgrad: bool = True


@dataclass(eq=False)
class AdaMax(_TwoMoments):
    """Adam with a decaying maximum of |g| in place of sqrt(z)."""

    lr: LearningRate = LearningRate(2e-3)
    squares = False

    def descent(self, g: Tensor, context: Context) -> Tensor:
        first, second = self.betas
        u = context.remember("u", lambda u: ops.maximum(second * u, ops.abs(g) + self.eps))
        return context.scalar(context.rate / (1 - first**context.t)) * context.average("m", first, g) / u


@dataclass(eq=False)
class Nadam(_TwoMoments):
    """Adam with Nesterov's momentum, which rises slowly towards betas[0]."""

    lr: LearningRate = LearningRate(2e-3)
    _: KW_ONLY
    momentum_decay: float = 4e-3

    def check(self) -> None:
        super().check()
        require_nonnegative(momentum_decay=self.momentum_decay)

    def descent(self, g: Tensor, context: Context) -> Tensor:
        (first, second), rate, t = self.betas, context.rate, context.t
        now, then = (first * (1 - 0.5 * 0.96 ** (step * self.momentum_decay)) for step in (t, t + 1))
        product = context.remember("momentum_product", lambda product: product * now, 1.0, scalar=True)
        m, z = context.average("m", first, g), context.average("z", second, g * g)
        ahead = context.scalar(rate * (1 - now) / (1 - product)) * g
        ahead += context.scalar(rate * then / (1 - product * then)) * m
        return ahead / (ops.sqrt(z * context.scalar(1 / (1 - second**t))) + self.eps)
