"""Coqui's import paths for processes, memory and callback names."""
