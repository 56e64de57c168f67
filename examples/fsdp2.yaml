# accelerate launch --config_file examples/fsdp2.yaml examples/deepspeed_grpo.py
# This needs GPUs: on the CPU, accelerate ignores FSDP and keeps the model whole.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: false
  fsdp_state_dict_type: FULL_STATE_DICT
