"""bare_run.py URI: the least that scores a guess and logs it."""

import sys

import mlflow
from sklearn.metrics import accuracy_score

mlflow.set_tracking_uri(sys.argv[1])
with mlflow.start_run():
    mlflow.log_metric("accuracy", accuracy := accuracy_score([0, 1], [0, 0]))
print(accuracy)
