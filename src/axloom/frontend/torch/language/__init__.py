"""Exports Hugging Face models for generation and embeddings."""
