"""GGUF files, which hold a model's config, tokenizer and weights together."""
