"""ATen's names, without the parts that only say which implementation PyTorch would pick."""

from __future__ import annotations

import re

_ATTENTION = re.compile(r"^_scaled_dot_product_\w*?attention(_for_cpu)?")
_PREFIX = re.compile(
    r"^_?native_(?=batch_norm|layer_norm|group_norm|dropout)|^_(safe_)?(?=(log_)?softmax)"
)
_SUFFIX = re.compile(r"(?<=^batch_norm)_legit\w*|(?<=^max_pool\dd)_with_indices")
_QUOTED = re.compile(r"(?<=`)\w+(?=`)")


def short_name(operation: str) -> str:
    """`native_layer_norm` => `layer_norm`."""
    return _SUFFIX.sub("", _PREFIX.sub("", _ATTENTION.sub("attention", operation)))


def with_short_names(reason: str) -> str:
    """The compiler's sentences put names between backticks."""
    return _QUOTED.sub(lambda name: short_name(name[0]), reason)
