"""Docstring examples run as tests, except those of adapters whose library is not installed."""

from importlib.util import find_spec

collect_ignore_glob = [f"cupyconv/{name}*" for name in ("dask", "torch") if not find_spec(name)]
