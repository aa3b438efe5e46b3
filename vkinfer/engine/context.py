"""How long a context to make room for."""

import warnings

from vkinfer.errors import VkinferError, VkinferWarning

USUAL_CONTEXT = 32768  # more is rarely used, and its cache would take gigabytes
LARGEST_CONTEXT = 1 << 21
_LEAST_CONTEXT = 256
_WORKING_BYTES = 384 << 20  # activations, staging and the driver's own


def choose_context(wanted: int | None, trained: int, bytes_per_position: int, free_bytes: int) -> int:
    """`free_bytes` is what the device has left beside the weights."""
    fits = max((free_bytes - _WORKING_BYTES) // bytes_per_position // _LEAST_CONTEXT, 1) * _LEAST_CONTEXT
    if wanted is None:
        usual = min(trained, USUAL_CONTEXT)
        if fits < usual:
            message = f"The context is {fits} tokens: no more of the model's {trained} fit in the GPU's memory."
            warnings.warn(message, VkinferWarning, stacklevel=2)
        return min(usual, fits)
    if not 1 <= wanted <= LARGEST_CONTEXT:
        raise VkinferError(f"The context must be from 1 to {LARGEST_CONTEXT} tokens, not {wanted}.")
    if wanted > fits:
        raise VkinferError(
            f"A context of {wanted} tokens needs {wanted * bytes_per_position >> 20} MiB, and only {fits} fit in the "
            "GPU's memory. Lower --ctx, or use --kv-type q8_0."
        )
    if wanted > trained:
        message = f"The model was trained on {trained} tokens, so its answers may fall apart before {wanted}."
        warnings.warn(message, VkinferWarning, stacklevel=2)
    return wanted
