"""The control plane's typed records. They hold no SQL, so any layer may import them."""
