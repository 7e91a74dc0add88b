"""Developer commands that check the GPU code, with or without a GPU. They are not installed."""
