"""Project templates and conformance checks for plugin authors."""
