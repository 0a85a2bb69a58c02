"""The schedulers for a GPU. They bind loops to blocks and threads."""
