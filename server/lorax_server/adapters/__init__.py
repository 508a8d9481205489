"""From a PEFT folder to a packed adapter, which is laid out as pool pages."""
