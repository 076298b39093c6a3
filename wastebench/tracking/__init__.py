"""MLflow logging. Run directories are the record; MLflow mirrors them."""
