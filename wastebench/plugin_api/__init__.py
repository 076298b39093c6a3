"""The plugin contract: hooks, specs, protocols and the plugin manager."""
