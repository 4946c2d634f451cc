"""Import Holocron from here. It decorates an unused class with `torch.jit.script`, which torch 2.16 lacks."""

from unittest.mock import patch

import torch
import torchvision  # noqa: F401  # imported first, so that it does not see the patch

with patch.object(torch.jit, "script", lambda decorated: decorated, create=True):
    import holocron

__all__ = ["holocron"]
