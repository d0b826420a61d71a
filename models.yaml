# The models that `roost serve` offers. Only `source` is required: see docs/reference/configuration.md.
models:
  # Small enough for any machine: a 270 MB download, converted to GGUF on first use.
  smol:
    source: hf://HuggingFaceTB/SmolLM2-135M-Instruct
    device: any

  # List more than fits in memory. Roost loads each on demand and makes room for it.
  #
  # chat:
  #   source: hf://Qwen/Qwen3-8B-GGUF:Q4_K_M
  #   context: {min: 8192, max: 32768}
  #   aliases: [gpt-4o-mini]
  #
  # large:                      # on a small GPU, its experts stay in RAM
  #   source: hf://Qwen/Qwen3-30B-A3B-GGUF:Q4_K_M
  #   idle_timeout: 30m
  #
  # batch:                      # safetensors, unconverted; needs vLLM and a GPU
  #   source: hf://Qwen/Qwen3-8B
  #   engine: vllm
  #   slots: 32
  #
  # embed:
  #   source: hf://sentence-transformers/all-MiniLM-L6-v2
  #   device: cpu
  #   pinned: true
  #
  # mine:
  #   source: ./models/mine.gguf  # relative to this file
