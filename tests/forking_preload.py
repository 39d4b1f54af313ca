"""The fork server imports this module once, so that no forked process pays for the slow imports."""

import gc
import importlib

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

PRELOADED = [
    "av",
    "diffusers.pipelines.wan.pipeline_wan",
    "diffusers.schedulers.scheduling_unipc_multistep",
    "eval_min",
    "forking",
    "pce_min",
    "peft",
    "psdpo_min",
    "scipy.stats",
    "transformers.models.umt5.modeling_umt5",
]
for name in PRELOADED:
    importlib.import_module(name)
get_checkpoint_conversion_mapping("umt5")  # The first call compiles a thousand regexes.
gc.freeze()  # Otherwise, every collection in a command would copy the server's memory.
