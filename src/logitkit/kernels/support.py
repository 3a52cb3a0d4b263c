"""Normalising over a few ids of each row, such as those that a sampler kept."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from logitkit.checks import check_bool, check_integer
from logitkit.kernels._rows import Rows, on_device
from logitkit.kernels.arrays import is_compiling, is_tensor, library_of, to_device_of

_IGNORED = -100


class Support(NamedTuple):
    """Each row's ids, with what makes `nll` read their logits as a whole row."""

    ids: Any
    columns: Any
    """Where the targets are among them."""
    counts: Any

    def hide_padding(self, logits: Any) -> Any:
        return library_of(logits).where(self.counts, logits, -np.inf)


def read_support(
    support: Any, targets: Any, like: Any, width: int, settings: dict[str, Any]
) -> Support:
    """In the library of `like`, [..., features]. Takes the settings that name tokens out."""
    for name in ("mask", "logit_bias"):
        if settings.pop(name, None) is not None:
            raise ValueError(f"support says which tokens count, and takes no {name}")
    if (size := settings.pop("vocab_size", None)) is not None:
        width = check_integer("vocab_size", size, 1, width)
    ignore_index = check_integer("ignore_index", settings.pop("ignore_index", _IGNORED), -(2**63))
    ids, targets = _as_ids(support, "support", like), _as_ids(targets, "targets", like)
    batch = tuple(like.shape[:-1])
    if not ids.ndim or tuple(ids.shape[:-1]) != batch or tuple(targets.shape) != batch:
        raise ValueError(
            f"support must have a list of ids, and targets an id, for each row of {batch}: "
            f"got shapes {tuple(ids.shape)} and {tuple(targets.shape)}"
        )
    library, ids, is_ignored = library_of(ids), _sorted_and_padded(ids), targets == ignore_index
    bad_target = targets.clip(0, width - 1) != targets
    bad_id = (ids.clip(-1, width - 1) != ids).any(-1)
    if not is_compiling() and not on_device(ids):
        for is_bad, message in [
            (bad_target, f"targets must be from 0 to {width - 1}, or ignore_index"),
            (bad_id, f"support must hold ids from 0 to {width - 1}, or -1"),
        ]:
            if len(rows := np.flatnonzero(np.asarray(is_bad & ~is_ignored))):
                raise ValueError(f"row {rows[0]}: {message}")
    # A target that is not listed gets column 0, which is padding. Column -1 makes the kernel refuse
    # a row, which a device can only do there.
    columns = library.where(bad_target | bad_id, -1, (1 * (ids == targets[..., None])).argmax(-1))
    counts = ids > library.roll(ids, 1, -1)  # An id counts once, however often it is listed.
    return Support(ids.clip(0, width - 1), library.where(is_ignored, _IGNORED, columns), counts)


def _sorted_and_padded(ids: Any) -> Any:
    """With at least one -1 in front, to a length at which a GPU's rows are aligned."""
    library, front = library_of(ids), 8 - ids.shape[-1] % 8
    if is_tensor(ids):
        return library.nn.functional.pad(ids.sort(-1).values, (front, 0), value=-1)
    widths = [(0, 0)] * (ids.ndim - 1) + [(front, 0)]
    return library.pad(library.sort(ids, -1), widths, constant_values=-1)


def nll_with_options(
    statistics: Callable[..., Any],
    logits: Any,
    targets: Any,
    support: Any,
    return_entropy: bool,
    **settings: Any,
) -> Any:
    """`statistics` is the kernel of that name, or its torch operator."""
    check_bool("return_entropy", return_entropy)
    if targets is None:
        raise TypeError("targets must be token ids, got None")
    if support is not None:
        if isinstance(logits, Rows):
            raise TypeError("with support, logits must be an array, not Rows")
        logits = logits if is_tensor(logits) or on_device(logits) else np.asarray(logits)
        width = logits.shape[-1] if logits.ndim else 0
        listed = read_support(support, targets, logits, width, settings)
        if is_tensor(logits):
            logits = logits.gather(-1, listed.ids)
        else:
            logits = library_of(logits).take_along_axis(logits, listed.ids, -1)
        logits, targets = listed.hide_padding(logits), listed.columns
    found = statistics(logits, targets, return_entropy, **settings)
    return found[1:] if return_entropy else found[1]


def _as_ids(values: Any, name: str, like: Any) -> Any:
    if is_tensor(like) and is_tensor(values):
        are_integers = not values.is_floating_point() and values.dtype != library_of(like).bool
    else:
        values = values if on_device(values) and on_device(like) else np.asarray(values)
        are_integers = values.dtype.kind in "iu"
    if not are_integers:
        raise TypeError(f"{name} must hold integers, got {values.dtype}")
    if is_tensor(like):
        return library_of(like).as_tensor(values, device=like.device).long()
    is_away = on_device(like) and not on_device(values)
    return (to_device_of(like, values) if is_away else values).astype(np.int64)
