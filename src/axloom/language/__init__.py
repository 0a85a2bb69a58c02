"""What a loaded language model adds to its graphs: text, embeddings and generation."""
