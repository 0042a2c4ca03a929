"""The thesis's diagnosis experiment: a VAE, an iVAE and a pre-trained VAE, over five folds.

Writes diagnosis.tsv and its bar chart (the thesis's figure 11). The cohorts' grids may differ.

    python pipelines/thesis_diagnosis.py LARGE_COHORT PATIENTS OUT
"""

import argparse
from pathlib import Path

import pandas as pd

import gpuvae as gv

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("large_cohort", help="the cohort for pre-training; it needs no labels")
parser.add_argument("patients")
parser.add_argument("out", type=Path)
parser.add_argument("--target", default="diagnosis")
parser.add_argument("--set", action="append", default=[], help="a setting, as key=value")
options = parser.parse_args()

output_directory, patients = options.out, gv.read_cohort(options.patients)
recipe = gv.load_recipe("thesis", ["split.folds=5", "prepare.max_frames=100", *options.set])
gv.check(patients, options.target, recipe).insist()

large_store = gv.prepare(
    gv.read_cohort(options.large_cohort), output_directory / "large-store", "thesis", options.set
)
gv.train(large_store, output_directory / "pretrained-model")

variants = {
    "vae": {},
    "ivae": {"model.prior": "time", "baselines.models": []},
    "pretrained": {
        "train.start_from": output_directory / "pretrained-model",
        "baselines.models": [],
    },
}
tables = []
for name, settings in variants.items():
    run = gv.run(
        patients,
        output_directory / name,
        options.target,
        recipe,
        settings,
        store=output_directory / "store",
    )
    tables.append(run.table("scores").replace({"model": {"vae": name}}))
table = pd.concat(tables).assign(latent_dim=recipe.model.latent_dim)
gv.write_table(output_directory / "diagnosis.tsv", table)
gv.plot.sweep(table, options.target).savefig(output_directory / "diagnosis.pdf")
print(table.query("metric == 'auc'")[["model", "probe", "value", "ci_low", "ci_high"]].to_string())
