"""The interpreter accepts much that the compiler does not, skips the GPU-only branches, and has no shared memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from processes import python_path

# These are launched in the ordinary way, after the kernel before them has ended.
UNHURRIED = {"_copy_pages", "_score", "_rotate_heads", "_swiglu", "_softmax_statistics", "_softmax_gradient"}
UNHURRIED |= {"_summarize", "_pack_survivors", "_apply_token_bitmask", "_bf16x3_gemm"}
UNHURRIED |= {"_norm_and_rotate", "_tree_attention", "_tree_query_gradient", "_tree_kv_gradient"}
KERNELS = UNHURRIED | {
    "_embed",
    "_window_slots",
    "_store_kv",
    "_rms_norm",
    "_fused_gemm",
    "_quantized_gemm",
    "_dequantize",
    "_quantize_rows",
    "_fp8_gemm",
    "_act_and_mul",
    "_add_branch",
    "_gate_heads",
    "_gate_tokens",
    "_gated_delta",
    "_short_conv",
    "_selective_scan",
    "_gated_group_norm",
    "_activate_rows",
    "_store_latent",
    "_gemm_by_head",
    "_convolve_spans",
    "_rope_and_store_kv",
    "list_items",
    "_prefill_attention",
    "_decode_attention",
    "_merge_kv_splits",
    "_top_k_top_p_threshold",
    "_draw_slices",
    "_advance",
    "_lora_shrink",
    "_lora_expand",
    "_select_experts",
    "_sort_by_expert",
    "_grouped_gemm",
    "_combine",
    "_search_ngrams",
    "_write_drafts",
}
WIDEST = ["attention,half,256,128", "attention,float32,128,64"]
RARER = ["latent_attention", "mamba", "experts,700", "attention,half,512,64", "training", "in_fp8", "details"]
QUANTIZED = ["quantized", "packed,3000,mxfp4/32/uint8,nf4/64"]  # whose largest tiles come closest to not fitting
# Each has its compute capability, the shared memory of a program, and what gpu_build.py is to build. That is slow, so
# deterministic mode and the rarer blocks are built only where they are tuned and where shared memory is scarcest.
GPUS = {
    "T4": (
        75,
        65536,
        [
            "start,1",
            "recurrent",
            "deterministic,8",
            *WIDEST,
            "attention,float32,256,64",
            "mamba",
            "training",
            "quantized",
            "packed,2,int4/128/float16",
            "in_fp8",
            "details",
        ],
    ),
    "A100": (80, 166912, ["start,1", "recurrent", "attention,half,128,64"]),
    "RTX 4090 and L4": (89, 101376, ["start,1", "recurrent", "deterministic,8", "tree,512", *WIDEST, *RARER]),
    "H100": (
        90,
        232448,
        [
            "start,16",
            "recurrent",
            "deterministic,8",
            "tree,128",
            "unfused",
            "long_k",
            "attention,half,256,128",
            *QUANTIZED,
            *RARER,
        ],
    ),
    "B200": (100, 232448, ["start,1", "recurrent", "long_k"]),
    "RTX 5090": (120, 101376, ["start,1", "recurrent"]),
}


@pytest.mark.timeout(900)  # up to a hundred builds, which take minutes on a busy core
@pytest.mark.parametrize("gpu", GPUS)
def test_the_kernels_compile_and_fit(gpu):
    capability, room, parts = GPUS[gpu]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment.update(PYTHONPATH=python_path(*sys.path), CUDA_VISIBLE_DEVICES="")
    command = [sys.executable, Path(__file__).with_name("gpu_build.py"), str(capability), str(room), *parts]
    kernels = json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)
    names = {kernel["name"] for kernel in kernels}
    assert names == KERNELS if gpu == "H100" else {"_decode_attention", "_grouped_gemm", "_lora_shrink"} < names
    assert [kernel for kernel in kernels if kernel["shared"] > room] == []
    for kernel in kernels:  # one that is launched early and never waits would race with the one before it
        assert kernel["waits"] == (capability >= 90 and kernel["name"] not in UNHURRIED)
