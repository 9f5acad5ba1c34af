"""Fine-tuning with LoRA and Optax, over a base that stays frozen and compressed."""
