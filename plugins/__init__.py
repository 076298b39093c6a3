"""The built-in plugins. Installed as `wastebench_plugins`; they use only wastebench's public API."""
