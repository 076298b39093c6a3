"""The plain timm recipe for a linear probe on a GPU: a DataLoader with a worker per core, and default precision.

timm_recipe.py MODEL TREE: fits on TREE/train, and scores TREE/val and TREE/test.
"""

import json
import multiprocessing
import os
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torchvision.datasets import ImageFolder

BATCH_SIZE = 128


@torch.inference_mode()
def extract_features(network, directory):
    images = ImageFolder(directory, timm.data.create_transform(**timm.data.resolve_model_data_config(network)))
    loader = torch.utils.data.DataLoader(images, BATCH_SIZE, num_workers=len(os.sched_getaffinity(0)))
    return np.concatenate([network(pixels.cuda()).cpu().numpy() for pixels, _ in loader]), images.targets


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")  # with Python 3.14's default, every worker imports torch again
    model_name, tree = sys.argv[1], Path(sys.argv[2])
    network = timm.create_model(model_name, pretrained=True, num_classes=0).eval().cuda()
    head = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    head.fit(*extract_features(network, tree / "train"))
    print(json.dumps({split: head.score(*extract_features(network, tree / split)) for split in ("val", "test")}))
