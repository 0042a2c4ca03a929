"""Describe a run's spatial networks and connection tests, for the methods paragraph."""

from gpuvae.results import Run


def describe_connectome_methods(run: Run) -> str:
    """Return the methods sentences about networks, or "" if `run` has none."""
    if not (network_count := len(run.table("networks"))):
        return ""
    rotation = (
        "The leading spatial components of the first fold's time-series VAE were rotated into "
        f"{network_count} networks by varimax and promax."
    )
    if run.table("connections").empty:
        return rotation
    return (
        f"{rotation} For each predicted outcome, the Fisher-transformed correlation between each "
        "pair of network time series was tested by the same permutations, with family-wise error "
        "correction over connections and outcomes."
    )
