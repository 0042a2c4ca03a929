"""The thesis's age and sex experiment: latent sizes 64 to 512, with either prior.

Writes sweep.tsv and the bar charts (its figures 8 and 10). Each run's report has the t-SNE maps
(its figures 7 and 9).

    python pipelines/thesis_age_sex.py DATA OUT
"""

import argparse

import gpuvae as gv

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("data")
parser.add_argument("out")
parser.add_argument("--latent-dims", type=int, nargs="+", default=[64, 128, 256, 512])
parser.add_argument("--set", action="append", default=[], help="a setting, as key=value")
options = parser.parse_args()

cohort = gv.read_cohort(options.data)
table = gv.sweep(
    cohort, options.out, ["age", "sex"], "thesis", options.set, latent_dims=options.latent_dims
)
print(table[["latent_dim", "target", "model", "probe", "metric", "value"]].to_string())
