import importlib.util

if importlib.util.find_spec("torch"):
    from library_checks import anywhere, device  # noqa: F401
