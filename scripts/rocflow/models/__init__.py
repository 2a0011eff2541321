"""Fits, converts and runs models. Each model format has a `ModelLoader` in `loaders/`."""
