"""Programs that run an export. They import nothing from wastebench, and the Python one runs on Python 3.10."""
