# python -m integrations.llamafactory chat examples/llamafactory.yaml
# API_HOST=127.0.0.1 python -m integrations.llamafactory api examples/llamafactory.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
template: smollm2
infer_dtype: float32  # most CPUs are slow in 16 bits
max_new_tokens: 256
