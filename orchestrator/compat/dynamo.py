"""What importing Dynamo would do to the user's process."""

import contextlib

from torch.distributions import Distribution

from .patches import patched


def validation_kept() -> contextlib.AbstractContextManager[None]:
    """Dynamo, as it starts, turns off the validation of arguments in every distribution. In here it cannot."""
    return patched(Distribution, "set_default_validate_args", lambda original, value: None)
