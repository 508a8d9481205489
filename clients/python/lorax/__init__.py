"""The Python client of lorax-server."""

from lorax._launch import launch
from lorax.client import AsyncClient, Client
from lorax.types import MergedAdapters

__all__ = ["AsyncClient", "Client", "MergedAdapters", "launch"]
__version__ = "0.2.0"
