"""What gradients must be on any device: those of the same formula in plain torch, in float64."""

import pytest
import torch
from torch.autograd import gradcheck
from torch.utils.checkpoint import checkpoint

import logitkit as lk

WIDTH = 208
SETTINGS = {
    "plain": {},
    "tempered": {"temperature": 0.7},
    "capped": {"softcap": 4.0, "vocab_size": 131},
    "masked": {"mask": torch.arange(WIDTH) % 7 != 3, "logit_bias": {5: 2.5, 6: -torch.inf}},
    "by_row": {"temperature": [[0.5, None, 2.0]] * 2, "softcap": [[None, 3.0, 9.0]] * 2},
    "cold": {"temperature": 5e-5, "softcap": 1e-4},
}
TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
TARGETS = torch.tensor([[0, -100, 130], [5, 64, 1]])


def normal(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def adjusted(x, temperature=1.0, softcap=None, mask=None, logit_bias=None, vocab_size=None):
    def column(value, default):
        rows = value if isinstance(value, list) else [[value]]
        found = torch.tensor([[each or default for each in row] for row in rows], dtype=x.dtype)
        return found[..., None] if isinstance(value, list) else found[0, 0]

    offsets, is_finite = torch.zeros(x.shape[-1], dtype=x.dtype), x.isfinite()
    for token, offset in (logit_bias or {}).items():
        offsets[token] = offset
    offsets[vocab_size or len(offsets) :] = -torch.inf
    if mask is not None:
        offsets[~mask] = -torch.inf
    cap, x = column(softcap, 0), x.where(is_finite, 0)
    x = torch.where(cap > 0, cap * (x / cap.where(cap > 0, 1)).tanh(), x)
    return ((x + offsets) / column(temperature, 1)).where(
        is_finite & offsets.isfinite(), -torch.inf
    )


def finite(x):
    return x.where(x.isfinite(), 0)


def entropy(y):
    return -(y.softmax(-1) * finite(y.log_softmax(-1))).sum(-1)


def nll(y, targets):
    picked = y.log_softmax(-1).gather(-1, targets.clamp(min=0)[..., None])[..., 0]
    return -picked.where(targets >= 0, 0)


def both(y, targets):
    return torch.stack([nll(y, targets), entropy(y) * (targets >= 0)])


def divergence(p, q):
    return (p.softmax(-1) * finite(p.log_softmax(-1) - q.log_softmax(-1))).sum(-1)


# ours, given the logits and settings; and torch's, given the adjusted logits
FUNCTIONS = {
    "nll": (lambda x, **s: lk.nll(x, TARGETS.to(x.device), **s), lambda y: nll(y, TARGETS)),
    "both": (
        lambda x, **s: torch.stack(lk.nll(x, TARGETS.to(x.device), return_entropy=True, **s)),
        lambda y: both(y, TARGETS),
    ),
    "entropy": (lk.entropy, entropy),
    "logsumexp": (lk.logsumexp, lambda y: y.logsumexp(-1)),
    "log_softmax": (lk.log_softmax, lambda y: y.log_softmax(-1)),
    "top_logprobs": (
        lambda x, **s: lk.top_logprobs(x, 3, **s)[1],
        lambda y: y.log_softmax(-1).sort(dim=-1, descending=True, stable=True).values[..., :3],
    ),
}


def assert_same(ours, theirs, inputs, device, dtype=torch.float64):
    """The values, and the gradients of a random weighted sum of the finite ones."""
    found = []
    for function, kind, place in (ours, dtype, device), (theirs, torch.float64, "cpu"):
        leaves = [x.to(dtype).to(place, kind).clone().requires_grad_() for x in inputs]
        values = function(*leaves).cpu().double()
        loss = (finite(values) * normal(*values.shape, seed=9)).sum()
        found.append([values.detach(), *torch.autograd.grad(loss, leaves)])
    assert {each.dtype for each in found[0][1:]} == {dtype}
    for own, wanted in zip(*found, strict=True):
        room = TOLERANCES[dtype] * float(finite(wanted).abs().max())
        torch.testing.assert_close(own.cpu().double(), wanted, atol=room, rtol=0)


def logits(width=WIDTH, seed=0):
    x = 3 * normal(2, 3, width, seed=seed)
    x[..., 9] = -torch.inf
    return x


class Gradients:
    @pytest.mark.parametrize("name", FUNCTIONS)
    @pytest.mark.parametrize("kind", SETTINGS)
    @pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
    def test_functions(self, place, name, kind, dtype):
        (ours, theirs), settings = FUNCTIONS[name], SETTINGS[kind]
        x = logits() * (1e-5 if kind == "cold" else 1)
        assert_same(
            lambda x: ours(x, **settings),
            lambda x: theirs(adjusted(x, **settings)),
            [x],
            place,
            dtype,
        )

    @pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
    @pytest.mark.parametrize("view", ["whole", "shifted", "odd", "strided"])
    def test_dtypes_and_views(self, place, dtype, view):
        index = {
            "whole": (slice(None), slice(3)),
            "shifted": (slice(None), slice(1, 4), slice(16_395)),
            "odd": (slice(None), slice(3), slice(1, 300)),
            "strided": (slice(None), slice(3), slice(0, 600, 2)),
        }[view]
        ours, theirs = FUNCTIONS["both"]
        x = 3 * normal(2, 4, 16_400) + 100 * (dtype == torch.float32)
        assert_same(lambda x: ours(x[index]), lambda x: theirs(x[index]), [x], place, dtype)

    @pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
    def test_softcap_merge_and_divergence(self, place, dtype):
        p, q = logits(), 3 * normal(2, 3, WIDTH, seed=1)
        cases = [
            (lambda x: lk.softcap(x, 4.0), lambda x: adjusted(x, softcap=4.0), [p]),
            (lambda *x: lk.merge(x, [1, 3]), lambda p, q: (p + 3 * q) / 4, [p, q]),
            (
                lambda *x: lk.merge(x, [1, 3], "probs"),
                lambda p, q: ((p.softmax(-1) + 3 * q.softmax(-1)) / 4).log(),
                [p, q],
            ),
            (lk.kl_divergence, divergence, [p, q]),
            (
                lambda p, q: lk.kl_divergence(p, q[..., :150], temperature=2.0, vocab_size=140),
                lambda p, q: divergence(p[..., :140] / 2, q[..., :140] / 2),
                [p, q],
            ),
        ]
        for case in cases:
            assert_same(*case, place, dtype)

    def test_an_infinite_divergence_has_finite_gradients(self, place):
        p, q = (x.float().to(place).requires_grad_() for x in (normal(2, 3, WIDTH), logits()))
        found = lk.kl_divergence(p, q)
        assert found.isposinf().all()
        to_p, to_q = torch.autograd.grad(found.sum(), [p, q])
        assert not to_p.any()
        torch.testing.assert_close(to_q, (q.softmax(-1) - p.softmax(-1)).where(q.isfinite(), 0))

    def test_ignored_and_bad_rows(self, place):
        x = logits().float()
        x[0, 1], x[1, 0, 2], x[1, 1, 3] = torch.nan, torch.nan, torch.inf
        x = x.to(place).requires_grad_()
        found, spread = lk.nll(x, TARGETS.to(place), return_entropy=True, errors="mark")
        assert (found[0, 1], spread[0, 1]) == (0, 0)
        assert found.isnan().tolist() == spread.isnan().tolist() == [[0, 0, 0], [1, 1, 0]]
        (found + spread).backward(torch.tensor([[1.0, 1, 1], [1, 0, 1]]).to(found))
        assert not x.grad[:, 1].any()
        assert x.grad.isnan().any(-1).tolist() == [[0, 0, 0], [1, 0, 0]]

    def test_support(self, place):
        support = torch.tensor(
            [
                [[7, 0, 7, -1], [-1] * 4, [130, 2, 3, 4]],
                [[5, -1, -1, -1], [1, 64, 64, 9], [3, 2, -1, 0]],
            ]
        )
        listed = (support[..., None] == torch.arange(WIDTH)).any(-2) | (TARGETS < 0)[..., None]
        assert_same(
            lambda x: FUNCTIONS["both"][0](
                x, support=support.to(place), temperature=0.7, softcap=5
            ),
            lambda x: both(adjusted(x, 0.7, 5).where(listed, -torch.inf), TARGETS),
            [logits()],
            place,
        )

    @pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
    @pytest.mark.parametrize("work", ["both", "entropy", "support", "logits", "top_logprobs"])
    def test_head(self, place, monkeypatch, work, dtype):
        from logitkit.kernels.autograd import head

        for name in "_DEVICE_BYTES", "SLICE_BYTES":  # so that there are several tiles
            monkeypatch.setattr(head, name, 1024)
        monkeypatch.setattr(head, "_BLOCK_POSITIONS", 4)
        settings = {"temperature": 0.8} | ({} if work == "support" else {"logit_bias": {4: 1.0}})
        support = torch.cat(
            [TARGETS[..., None].clamp(min=-1), torch.tensor([3, 9, -1]).expand(2, 3, 3)], -1
        )

        def ours(hidden, weight, bias, gain):
            own = lk.Head(
                weight, gain, bias=bias, softcap=6.0, scale=0.5, norm_offset=1, vocab_size=200
            )
            if work == "logits":
                return own.logits(hidden)
            if work == "entropy":
                return own.entropy(hidden, **settings)
            if work == "top_logprobs":
                return own.top_logprobs(hidden, 3, **settings)[1]
            listed = support.to(place) if work == "support" else None
            return torch.stack(
                own.nll(hidden, TARGETS.to(place), support=listed, return_entropy=True, **settings)
            )

        def theirs(hidden, weight, bias, gain):
            states = torch.rms_norm(hidden, (16,), gain + 1, 1e-6)
            x = 0.5 * (states @ weight.T + bias)[..., :200]
            if work == "logits":
                return adjusted(x, softcap=6.0)
            y = adjusted(x, softcap=6.0, **settings)
            if work == "support":
                return both(
                    y.where((support[..., None] == torch.arange(200)).any(-2), -torch.inf), TARGETS
                )
            return FUNCTIONS[work][1](y)

        shapes = (2, 3, 16), (WIDTH, 16), (WIDTH,), (16,)
        assert_same(
            ours, theirs, [normal(*shape, seed=i) for i, shape in enumerate(shapes)], place, dtype
        )

    def test_a_frequent_token_of_a_checkpointed_support(self, place):
        ids, gradients = torch.arange(4, device=place).expand(4096, 4), []

        def loss(hidden, weight, bias):
            return lk.Head(weight, bias=bias).nll(hidden, ids[:, 0], support=ids).mean()

        for dtype in torch.float32, torch.bfloat16:
            values = normal(4096, 8) / 9 + 1, normal(50, 8) / 9, torch.zeros(50)
            inputs = [x.to(place, dtype).requires_grad_() for x in values]
            checkpoint(loss, *inputs, use_reentrant=False).backward()
            gradients.append([x.grad.float() for x in inputs])
        torch.testing.assert_close(*gradients, atol=0.02, rtol=0)

    def test_gradcheck(self, place):
        p, q = (normal(2, 5, seed=seed).to(place).requires_grad_() for seed in range(2))
        targets = torch.tensor([1, 4], device=place)
        assert gradcheck(lambda x: lk.nll(x, targets, return_entropy=True, softcap=2.0), [p])
        assert gradcheck(lambda x: lk.top_logprobs(x, 2)[1], [p])
        assert gradcheck(lambda x: lk.log_softmax(lk.softcap(x, 2.0)), [p])
        assert gradcheck(lambda x: lk.nll(x[0], 3) + lk.logsumexp(x[1]), [p])
        assert gradcheck(lk.kl_divergence, [p, q])
        assert gradcheck(lambda *x: lk.merge(x, mode="probs"), [p, q])
        assert gradcheck(lambda x, weight: lk.Head(weight).nll(x, targets % 2), [p, q])

    def test_opcheck(self, place):
        from logitkit.kernels.autograd import head, operators  # noqa: F401 (they register)
        from logitkit.kernels.autograd.settings import pack

        p, q = (normal(2, 2100, seed=seed).float().to(place).requires_grad_() for seed in range(2))
        ids, ops = torch.tensor([1, 0], device=place), torch.ops.logitkit
        for operator, *arguments in [
            (ops.statistics, p, True, True, *pack({"targets": ids, "temperature": 0.5})),
            (ops.log_softmax, p, *pack({})),
            (ops.softcap, p, *pack({"softcap": 2.0})),
            (ops.top_logprobs, p, 3, *pack({})),
            (ops.merge, [p, q], [1.0, 2.0], "probs", *pack({})),
            (
                ops.kl_divergence,
                p,
                q,
                *pack({"temperature": 1, "vocab_size": None, "errors": "raise"}),
            ),
            (ops.sample, p.detach(), False, *pack({"seed": 2**64 - 1, "step": 0})),
            (ops.listed_product, p, q, ids.expand(2, 2)),
            (
                ops.head_statistics,
                p,
                True,
                False,
                q,
                None,
                None,
                *pack({"targets": ids, "softcap": None, "vocab_size": 2}),
            ),
        ]:
            torch.library.opcheck(operator.default, tuple(arguments))

    def test_one_compiled_graph(self, place):
        weight = normal(WIDTH, 16).float().to(place).requires_grad_()
        head, targets = lk.Head(weight, torch.ones(16, device=place)), TARGETS.to(place)
        support = torch.stack([targets.clamp(min=0), targets * 0 + 2], -1)

        def work(hidden, step):
            x = lk.softcap(hidden @ weight.T, 9.0)
            loss, spread = lk.nll(x, targets, return_entropy=True, logit_bias={3: 1.0})
            loss = loss + spread + lk.entropy(x) + lk.logsumexp(x, temperature=0.5)
            loss = loss + lk.kl_divergence(x, lk.merge([x, lk.log_softmax(x * 2)]))
            loss = loss + lk.top_logprobs(x, 2)[1].sum(-1) + lk.nll(x, targets, support=support)
            loss = loss + head.nll(hidden, targets) + head.nll(hidden, targets, support=support)
            return loss.sum(), lk.sample(x, top_p=0.9, seed=2**64 - 1, step=step), lk.argmax(x)

        torch.compiler.reset()
        backend = "inductor" if torch.device(place).type == "cuda" else "aot_eager"
        compiled = torch.compile(work, fullgraph=True, backend=backend)
        hidden = normal(2, 3, 16).float().to(place).requires_grad_()
        for step in range(3):
            found = [function(hidden, step) for function in (compiled, work)]
            torch.testing.assert_close(*found, atol=1e-4, rtol=1e-5)
            gradients = [torch.autograd.grad(each[0], [hidden, weight]) for each in found]
            torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)
