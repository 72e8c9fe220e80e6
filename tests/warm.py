"""What the fork server of processes.py imports, once for all ranks."""

import gc
import os
from importlib import import_module
from importlib.util import find_spec

os.environ |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}  # read at import

for name in (
    "av",
    "lightning",
    "pytest",
    "torch.distributed.run",
    "transformers.models.internvl.modeling_internvl",
    "transformers.models.qwen2_5_vl.modeling_qwen2_5_vl",
    "transformers.models.qwen2_5_vl.processing_qwen2_5_vl",
    "transformers.trainer",
    "vlm_data.demo",
    "vlm_data.loader",
):
    import_module(name)
if find_spec("deepspeed"):  # Accelerate imports it wherever it is installed
    import_module("deepspeed").ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo does, and needs no compiling
    import_module("deepspeed.runtime.engine")

gc.freeze()  # a collection in a rank would copy the pages of all those modules
