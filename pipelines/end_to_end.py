"""The whole GPU chain: DALI, the VAE, DLPack, IncrementalPCA, then SVM and kNN.

On a GPU with RAPIDS, only the final scores leave the device. On a CPU the same lines run on NumPy
and scikit-learn.

    python pipelines/end_to_end.py DATA OUT age sex
"""

import argparse
from pathlib import Path

import numpy as np

import gpuvae as gv

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("data", type=Path)
parser.add_argument("out", type=Path)
parser.add_argument("targets", nargs="+")
parser.add_argument(
    "--components", type=int, default=32, help="number of IncrementalPCA components"
)
parser.add_argument("--set", action="append", default=[], help="a setting, as key=value")
options = parser.parse_args()

gpu_settings = ["train.feed=dali", "probe.probes=svm,knn", "baselines.models=chance"]
recipe = gv.load_recipe("default", gpu_settings + options.set)
cohort = gv.read_cohort(options.data)
gv.check(cohort, options.targets, recipe).insist()
store = gv.prepare(cohort, options.out / "store", recipe)

participant_ids = np.random.default_rng(recipe.seed).permutation(store.roster.people)
training_ids = participant_ids[len(participant_ids) // 5 :]
model = gv.train(store, options.out / "model", training_ids)  # DALI loads the batches
latents = gv.encode(store, model)  # passed from Torch to CuPy through DLPack
reduced = gv.reduce(latents, options.components)  # cuML's IncrementalPCA, fitted on training_ids
scores = gv.probe(reduced, options.targets, options.out / "scores")  # cuML's SVM and kNN

print(reduced)
print(scores[["target", "model", "probe", "metric", "value", "ci_low", "ci_high"]].to_string())
