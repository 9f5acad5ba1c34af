"""LoRA adapters: PEFT's files, the base model that they belong to, and how an engine loads one."""
