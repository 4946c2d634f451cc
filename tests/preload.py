"""The slow imports of a training command. The fork server runs them once, for all the processes that it forks."""

import gc
from importlib import import_module

THIRD_PARTY_MODULES = [
    "cv2",
    "hotcoco",
    "matplotlib.font_manager",
    "scipy.cluster.hierarchy",
    "scipy.sparse.csgraph",
    "scipy.spatial",
    "timm",
    "torch._dynamo",  # the optimizers import it
    "torch.distributed.run",
]

gc.disable()
for module_name in THIRD_PARTY_MODULES:
    import_module(module_name)
for module_name in ("api.train", "api.evaluate", "cli.train", "cli.evaluate", "models.pylocron", "training.trainer"):
    import_module(f"detection.{module_name}")
gc.freeze()  # a collection in a forked process would copy the pages of all these objects
gc.enable()
gc.set_threshold(100_000)
