"""Each objective written from its definition, in ordinary PyTorch, one example at a time.

It shares no code with the product. Margins are logit[label] - logit[k] for each other class k.
"""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

MEAN, STD = 0.4, 0.3
SHAPE, CLASSES = (2, 5, 4), 3


class Scaling(nn.Module):
    """x → scale x + shift, by channel."""

    def __init__(self, scale, shift):
        super().__init__()
        self.scale, self.shift = scale, shift

    def forward(self, x):
        shape = (-1, *[1] * (x.ndim - 2))
        return self.scale.reshape(shape) * x + self.shift.reshape(shape)


def small_cnn(batch_norm=True):
    """Its batch norms have scales of both signs."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(5)
        model = nn.Sequential(
            Scaling(*torch.tensor([1 / STD, -MEAN / STD], dtype=torch.float64)),
            nn.Conv2d(2, 3, 3, stride=2, padding=1),
            nn.BatchNorm2d(3),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(18, 7),
            nn.BatchNorm1d(7),
            nn.ReLU(),
            nn.Linear(7, CLASSES),
        ).double()
        for norm in model[2], model[6]:
            nn.init.normal_(norm.weight)
            nn.init.normal_(norm.bias, mean=0.5)
    if not batch_norm:
        del model[6], model[2]
    return model


def at_statistics_of(model, x):
    """The model with each batch norm as the affine map that it is on the clean batch `x`."""
    layers = []
    for module in model:
        layer = module
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
            scale = module.weight / torch.sqrt(variance + module.eps)
            layer = Scaling(scale, module.bias - scale * mean)
        layers.append(layer)
        x = module(x)  # PyTorch's own batch norm, which also moves the stored statistics
    return nn.Sequential(*layers)


def as_matrix(layer, like):
    """(W, b) of an affine layer whose input is shaped `like` one example, on flattened values."""
    bias = layer(torch.zeros_like(like)[None]).flatten()
    units = torch.eye(like.numel(), dtype=like.dtype).reshape(-1, *like.shape)
    return (layer(units).flatten(1) - bias).T, bias


def least(weight, bias, lower, upper):
    """The least value of W x + b over a box."""
    return weight.clamp(min=0) @ lower.flatten() + weight.clamp(max=0) @ upper.flatten() + bias


def boxes(net, lower, upper):
    """IBP's box at the input of each layer."""
    found = []
    for layer in net:
        found.append((lower, upper))
        if isinstance(layer, nn.ReLU):
            lower, upper = layer(lower), layer(upper)
        else:
            (w, b), shape = as_matrix(layer, lower), layer(lower[None]).shape[1:]
            ends = least(w, b, lower, upper), -least(-w, -b, lower, upper)
            lower, upper = (end.reshape(shape) for end in ends)
    return found


def margin_rows(label):
    identity = torch.eye(CLASSES, dtype=torch.float64)
    return torch.stack([identity[label] - identity[k] for k in range(CLASSES) if k != label])


def cross_entropy(margins):
    return torch.log(1 + torch.exp(-margins).sum())


def ibp_margins(net, lower, upper, label):
    rows = margin_rows(label)
    return least(rows @ net[-1].weight, rows @ net[-1].bias, *boxes(net, lower, upper)[-1])


def crown_margins(net, lower, upper, label):
    """Carries a lower bound A z + constant from the logits back to the input."""
    a, constant = margin_rows(label), 0
    for layer, (low, high) in reversed(list(zip(net, boxes(net, lower, upper), strict=True))):
        if isinstance(layer, nn.ReLU):
            lines = map(relu_lines, low.flatten(), high.flatten())
            below, above, intercept = map(torch.stack, zip(*lines, strict=True))
            constant = constant + a.clamp(max=0) @ intercept
            a = a.clamp(min=0) * below + a.clamp(max=0) * above
        else:
            weight, bias = as_matrix(layer, low)
            a, constant = a @ weight, constant + a @ bias
    return least(a, constant, lower, upper)


def relu_lines(low, high):
    """The lower line's slope, and the upper line's slope and intercept."""
    zero, one = torch.zeros_like(low), torch.ones_like(low)
    if high <= 0:
        return zero, zero, zero
    if low >= 0:
        return one, one, zero
    return one if high > -low else zero, high / (high - low), -low * high / (high - low)


def pgd(badness, lower, upper, noise, method):
    """The worst of the start and the points after each step."""
    lower, upper = lower.detach(), upper.detach()
    points = [lower + noise * (upper - lower)]
    for _ in range(method.steps):
        x = points[-1].clone().requires_grad_()
        (gradient,) = torch.autograd.grad(badness(x), x)
        moved = points[-1] + method.step_size * (upper - lower) / 2 * gradient.sign()
        points.append(torch.clamp(moved, lower, upper))
    return max(points, key=lambda point: badness(point).item())


class Connector(torch.autograd.Function):
    """TAPS's decree of how a point depends on the faces of its box."""

    @staticmethod
    def forward(context, z, lower, upper, c):
        context.shares = [
            torch.where(upper == lower, 0.5, (1 - distance / (c * (upper - lower))).clamp(min=0))
            for distance in (z - lower, upper - z)
        ]
        return z.clone()

    @staticmethod
    def backward(context, gradient):
        return None, gradient * context.shares[0], gradient * context.shares[1], None


@dataclass
class Step:
    """The losses of one batch. `noise(shape)` gives the uniform values that start an attack."""

    model: nn.Sequential
    x: torch.Tensor
    y: list
    eps: float
    progress: float
    noise: object

    def __post_init__(self):
        self.net = at_statistics_of(self.model, self.x)
        self.lower, self.upper = (self.x - self.eps).clamp(0, 1), (self.x + self.eps).clamp(0, 1)
        self.examples = list(zip(self.lower, self.upper, self.y, strict=True))

    def total(self, method, kappa=0.0, l1=0.0, weight_decay=0.0, shi=0.0):
        loss = getattr(self, method.name.replace("-", "_"))(method)
        loss = kappa * self.loss_at(self.x, self.y) + (1 - kappa) * loss
        for layer in self.model:
            if isinstance(layer, nn.Linear | nn.Conv2d):
                loss = (
                    loss + l1 * layer.weight.norm(1) + weight_decay / 2 * layer.weight.norm() ** 2
                )
        return loss + shi * (1 - self.progress) * sum(self.shi_terms()) if shi else loss

    def loss_at(self, x, y):
        return functional.cross_entropy(self.net(x), torch.tensor(y))

    def attacked(self, method):
        found = []
        for (lower, upper, y), noise in zip(self.examples, self.noise(self.x.shape), strict=True):
            found.append(
                pgd(lambda x, y=y: self.loss_at(x[None], [y]), lower, upper, noise, method)
            )
        return torch.stack(found)

    def ibp(self, _=None):
        return mean(cross_entropy(ibp_margins(self.net, *example)) for example in self.examples)

    def pgd(self, method):
        return self.loss_at(self.attacked(method), self.y)

    def crown_ibp(self, method):
        beta = (1 - self.progress) + self.progress * method.beta_end
        return mean(
            cross_entropy(
                beta * crown_margins(self.net, *e) + (1 - beta) * ibp_margins(self.net, *e)
            )
            for e in self.examples
        )

    def sabr(self, method):
        losses = []
        for (lower, upper, label), point in zip(self.examples, self.attacked(method), strict=True):
            width = method.shrink * (upper - lower)
            corner = torch.clamp(point - width / 2, lower, upper - width)
            losses.append(cross_entropy(ibp_margins(self.net, corner, corner + width, label)))
        return mean(losses)

    def mtl_ibp(self, method):
        return (1 - method.alpha) * self.pgd(method) + method.alpha * self.ibp()

    def cc_ibp(self, method):
        losses = []
        for example, point in zip(self.examples, self.attacked(method), strict=True):
            attacked = margin_rows(example[2]) @ self.net(point[None])[0]
            bounds = ibp_margins(self.net, *example)
            losses.append(cross_entropy((1 - method.alpha) * attacked + method.alpha * bounds))
        return mean(losses)

    def taps(self, method):
        if self.progress < 1:
            return self.ibp()
        dense = [index for index, layer in enumerate(self.net) if isinstance(layer, nn.Linear)]
        split, losses = dense[-method.dense_layers], []
        classifier = self.net[split:]
        noises = iter(self.noise((len(self.y) * (CLASSES - 1), classifier[0].in_features)))
        for lower, upper, label in self.examples:
            box, margins = boxes(self.net, lower, upper)[split], []
            for row in margin_rows(label):
                z = pgd(
                    lambda z, row=row: -row @ classifier(z[None])[0], *box, next(noises), method
                )
                z = Connector.apply(z, *box, method.connector)
                margins.append(row @ classifier(z[None])[0])
            losses.append(cross_entropy(torch.stack(margins)))
        loss = mean(losses)
        loss.register_hook(lambda gradient: method.gradient_scale * gradient)
        return loss * self.ibp()

    def shi_terms(self):
        """Tightness, the balance of the means and that of the variances, each over the ReLUs."""
        by_layer = zip(*(boxes(self.net, *example[:2]) for example in self.examples), strict=True)
        ends = [[torch.stack(end) for end in zip(*layer, strict=True)] for layer in by_layer]
        first, terms = (ends[1][1] - ends[1][0]).mean() / 2, []  # after the normalisation
        for layer, (lower, upper) in zip(self.net, ends, strict=True):
            if isinstance(layer, nn.ReLU):
                centre, radius = (upper + lower) / 2, (upper - lower) / 2
                active, inactive, squares = lower > 0, upper < 0, (centre - centre.mean()) ** 2
                ratios = [first / radius.mean(), torch.ones_like(first), torch.ones_like(first)]
                if active.any() and inactive.any():
                    means = centre[active].sum() / -centre[inactive].sum()
                    variances = squares[active].sum() / squares[inactive].sum()
                    ratios[1:] = min(means, 1 / means), min(variances, 1 / variances)
                terms.append(functional.relu(0.5 - torch.stack(ratios)) / 0.5)
        return mean(terms)


def mean(values):
    return torch.stack(list(values)).mean(0)
