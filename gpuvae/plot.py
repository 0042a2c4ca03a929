"""Plot any figure of a run's report. Each function returns a matplotlib `Figure`."""

from gpuvae.reporting.brain_plots import along, difference, mask, pattern, reconstructions
from gpuvae.reporting.charts import predictions, scores, sites, sweep, training
from gpuvae.reporting.connectome import connectome, networks
from gpuvae.reporting.embedding import latent_map

__all__ = [
    "along",
    "connectome",
    "difference",
    "latent_map",
    "mask",
    "networks",
    "pattern",
    "predictions",
    "reconstructions",
    "scores",
    "sites",
    "sweep",
    "training",
]
