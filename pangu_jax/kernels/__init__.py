"""Every fast path, behind one chooser."""
