"""The keys of public models' configs that bear on memory."""


def _config(model_type, layers, width, heads, kv_heads, ffn, vocab, context, **more):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": ffn,
        "vocab_size": vocab,
        "max_position_embeddings": context,
    } | more


LLAMA_8B = _config("llama", 32, 4096, 32, 8, 14336, 128256, 131072)
QWEN_7B = _config(
    "qwen2", 28, 3584, 28, 4, 18944, 152064, 32768, sliding_window=131072, use_sliding_window=False
)
QWEN_MOE = _config("qwen3_moe", 48, 2048, 32, 4, 6144, 151936, 40960) | {
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
GPT_OSS = _config("gpt_oss", 24, 2880, 64, 8, 2880, 201088, 131072) | {
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "quantization_config": {"quant_method": "mxfp4"},
}
DEEPSEEK_LITE = _config("deepseek_v2", 27, 2048, 16, 16, 10944, 102400, 163840) | {
    "kv_lora_rank": 512,
    "q_lora_rank": None,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
}
QWEN35_9B = {
    "model_type": "qwen3_5",
    "text_config": _config("qwen3_5_text", 32, 4096, 16, 4, 12288, 248320, 262144)
    | {
        "head_dim": 256,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
}
GEMMA3_4B = {
    "model_type": "gemma3",
    "text_config": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 34,
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "sliding_window": 1024,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "vision_config": {
        "num_hidden_layers": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "image_size": 896,
        "patch_size": 14,
    },
}
E5_LARGE = _config("xlm-roberta", 24, 1024, 16, None, 4096, 250002, 514)
GLM4_9B = {
    "model_type": "chatglm",
    "architectures": ["ChatGLMModel"],
    "num_layers": 40,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "multi_query_group_num": 2,
    "kv_channels": 128,
    "ffn_hidden_size": 13696,
    "padded_vocab_size": 151552,
    "seq_length": 131072,
}
NEMOTRON_SUPER = _config("nemotron_h", None, 4096, 32, 2, 2688, 131072, 262144) | {
    "layers_block_type": (["mamba", "moe"] * 5 + ["attention"]) * 8,
    "head_dim": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
    "n_routed_experts": 512,
    "num_experts_per_tok": 22,
    "moe_intermediate_size": 2688,
    "moe_latent_size": 1024,
    "moe_shared_expert_intermediate_size": 5376,
}
ALL = (
    GLM4_9B,
    NEMOTRON_SUPER,
    LLAMA_8B,
    QWEN_7B,
    QWEN_MOE,
    GPT_OSS,
    DEEPSEEK_LITE,
    QWEN35_9B,
    GEMMA3_4B,
    E5_LARGE,
)
