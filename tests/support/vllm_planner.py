"""Runs command lines through real vLLM, as far as it gets without a GPU. For vLLM's own Python.

    python vllm_planner.py < launches.json > answers.jsonl

It takes [{"args": [...], "env": {...}}, ...], and answers each on a line, with {"error": ...} or
{"needed_bytes": ...}. A last line has some of vLLM's constants. The argument parser, the
configuration, the model's layers, the choice of attention backend and the KV planner are vLLM's
own. The card is a fake H100, and the model is built on torch's `meta` device, with no weights,
tokenizer or image encoder.

It uses vLLM's internals, and follows those of 0.36.
"""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
import traceback
from types import SimpleNamespace
from unittest import mock

ANSWERS = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)  # vLLM logs to stdout.


def imagine_a_gpu():
    # Its kernels' libraries link to the driver's, which they call only to compute.
    with tempfile.TemporaryDirectory() as folder:
        driver = f"{folder}/libcuda.so.1"
        build = ["cc", "-shared", "-Wl,-soname,libcuda.so.1", "-xc", os.devnull, "-o", driver]
        subprocess.run(build, check=True)
        ctypes.CDLL(driver)
    sys.setdlopenflags(os.RTLD_LAZY)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Otherwise it turns Triton off, for lack of a driver.
    import torch

    card = SimpleNamespace(
        name="NVIDIA H100 80GB HBM3",
        major=9,
        minor=0,
        total_memory=80 << 30,
        multi_processor_count=132,
        is_integrated=0,
    )
    torch.cuda.get_device_properties = lambda *_, **__: card
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
    torch.cuda.Stream = torch.cuda.Event = torch.cuda.current_stream = mock.MagicMock()
    sys.modules["humming"] = None  # Kernels that ask the driver about the card.
    import torch.distributed._symmetric_memory as symmetric

    symmetric.empty = lambda size, dtype, **_: torch.empty(size, dtype=dtype, device="meta")
    symmetric.rendezvous = lambda *_, **__: mock.MagicMock(buffer_ptrs=[0] * 8)
    from triton.backends.nvidia.driver import CudaDriver

    CudaDriver.is_active = staticmethod(lambda: False)
    import vllm.platforms

    vllm.platforms.resolve_current_platform_cls_qualname = lambda: (
        "vllm.platforms.cuda.CudaPlatform"
    )
    vllm.platforms._current_platform = None
    type(vllm.platforms.current_platform).device_count = classmethod(lambda _: 8)
    import vllm.triton_utils
    from vllm.model_executor.models import registry
    from vllm.v1.worker.workspace import init_workspace_manager

    registry._run_in_subprocess = lambda call: call()  # A new process would see no GPU.
    init_workspace_manager(torch.device("meta"))


def configure(args):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    if not hasattr(configure, "parser"):
        configure.parser = FlexibleArgumentParser(prog="vllm")
        ServeSubcommand().subparser_init(configure.parser.add_subparsers(dest="subparser"))
    parsed = configure.parser.parse_args([*args, "--skip-tokenizer-init", "--language-model-only"])
    parsed.model = parsed.model_tag or parsed.model
    ServeSubcommand().validate(parsed)
    parsed.reasoning_parser = ""  # It would ask the tokenizer for its tokens.
    engine_args = AsyncEngineArgs.from_cli_args(parsed)
    return engine_args.create_engine_config(usage_context=UsageContext.OPENAI_API_SERVER)


def group(rank, size):
    return mock.MagicMock(
        device="meta",
        rank=rank,
        rank_in_group=rank,
        world_size=size,
        is_first_rank=rank == 0,
        is_last_rank=rank == size - 1,
        **{"device_group.size.return_value": size, "device_group.rank.return_value": rank},
    )


def become_worker(config, stage):
    from vllm.distributed import parallel_state

    parallel = config.parallel_config
    parallel_state._TP = parallel_state._EP = group(0, parallel.tensor_parallel_size)
    parallel_state._PP = group(stage, parallel.pipeline_parallel_size)
    parallel_state._DP = parallel_state._DCP = parallel_state._PCP = group(0, 1)
    parallel_state._WORLD = group(0, parallel.world_size)


def layers_of(config, stage, built):
    """The stage's attention and state layers. They do not depend on the context or the slots."""
    import torch
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    class OnMeta(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.item and args[0].is_meta:
                return 0.0
            if str((kwargs or {}).get("device")) not in ("None", "cpu"):
                kwargs = kwargs | {"device": "meta"}
            return function(*args, **kwargs or {})

    layers, parallel = config.compilation_config.static_forward_context, config.parallel_config
    split = parallel.tensor_parallel_size, os.environ.get("VLLM_PP_LAYER_PARTITION"), stage
    key = config.model_config.model, config.cache_config.cache_dtype, split
    layers.clear()
    if key not in built:
        config.device_config.device = torch.device("meta")
        with torch.device("meta"), OnMeta(), set_default_torch_dtype(config.model_config.dtype):
            initialize_model(vllm_config=config)
        built[key] = dict(layers), config.cache_config.cache_dtype
    known, config.cache_config.cache_dtype = built[key]
    layers.update(known)


def plan(args, built):
    """The steps of `EngineCore._initialize_kv_caches`, up to the allocation."""
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
    from vllm.v1.core import kv_cache_planning as planning
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
    from vllm.v1.worker.worker_base import WorkerBase

    config = configure(args)
    cache, parallel = config.cache_config, config.parallel_config

    def ask_workers():
        caches, layouts = [], []
        for stage in range(parallel.pipeline_parallel_size):
            become_worker(config, stage)
            with set_current_vllm_config(config):
                layers_of(config, stage, built)
                current_platform.update_block_size_for_backend(config)
                caches += [get_kv_cache_layer_configs(config)] * parallel.tensor_parallel_size
                worker = SimpleNamespace(vllm_config=config)
                layouts.append(WorkerBase.get_supported_kv_cache_layouts(worker))
        return caches, layouts

    caches, layouts = ask_workers()
    if (size := planning.resolve_mamba_block_size(config, caches)) is not None:
        cache.mamba_block_size = size
        caches, layouts = ask_workers()
    resolve_kv_cache_layout(config, layouts, [each for one in caches for each in one.values()])
    groups = planning.get_global_kv_cache_groups(config, caches)
    given = [cache.kv_cache_memory_bytes or 0] * len(caches)
    pool, _ = planning.plan_kv_cache(config, caches, given, groups)
    if not groups:
        return {"needed_bytes": 0}
    cache.num_gpu_blocks = pool.num_blocks
    cache.block_size = min(each.block_size for each in groups)
    config.validate_block_size()
    blocks = 1 + sum(each.max_allocated_blocks_per_request(config) for each in groups)
    return {"needed_bytes": blocks * max(each.bytes_per_block for each in pool.pipeline_stages)}


def constants():
    from vllm.model_executor.models import gemma4_mm
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    info = mock.MagicMock(**{"get_max_image_soft_tokens.return_value": 0})
    info.has_audio.return_value = False
    info.ctx.model_config.get_multimodal_config().limit_per_prompt = {}
    media = gemma4_mm.Gemma4ProcessingInfo.get_mm_max_tokens_per_item(info, 0, {})
    return {
        "tool_parsers": ToolParserManager.list_registered(),
        "reasoning_parsers": ReasoningParserManager.list_registered(),
        "media_tokens": {"gemma4": max(media.values())},
    }


def main():
    imagine_a_gpu()
    del os.environ["CUDA_VISIBLE_DEVICES"]
    built = {}
    for launch in json.load(sys.stdin):
        try:
            with mock.patch.dict(os.environ, launch["env"]):
                answer = plan(launch["args"], built)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), file=ANSWERS)
    print(json.dumps(constants()), file=ANSWERS)


if __name__ == "__main__":
    main()
