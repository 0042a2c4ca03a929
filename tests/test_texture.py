"""The texture view's VAE, against a mixture of Gaussians in closed form."""

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal, norm

import gpuvae as gv
from gpuvae.networks import mixture
from tests.support import get_primary_row, make_brain, make_cohort

MASK = make_brain() > 0
SETTINGS = {"split.folds": 2, "probe.permutations": 0, "maps.permutations": 0}


def compute_log_joint(vae, volume):
    """Return the joint log density of each patch and pattern in voxel space: (x, y, z, pattern)."""
    inverse_weighting = np.linalg.inv(np.eye(27) - (1 - mixture._LEVEL_WEIGHT) / 27)
    noise = multivariate_normal(
        cov=float(vae._variance.detach()) * inverse_weighting @ inverse_weighting
    )
    patches = np.lib.stride_tricks.sliding_window_view(np.pad(volume, 1), (3, 3, 3))
    means = vae.patterns.detach().numpy() @ inverse_weighting
    return noise.logpdf(patches.reshape(*volume.shape, 1, 27) - means) - np.log(len(means))


def test_elbo_equals_the_mixture_log_likelihood():
    vae, volume = mixture.MixtureVAE(torch.from_numpy(MASK)), make_brain() / 1000
    columns = np.arange(0, MASK.sum(), 7)
    noise = torch.tensor(norm.ppf((columns + 0.5) / MASK.sum()))[None]
    terms = vae.compute_loss_terms(torch.from_numpy(volume[MASK])[None], None, noise)
    expected = -logsumexp(compute_log_joint(vae, volume), axis=-1)[MASK][columns].sum()
    np.testing.assert_allclose((terms.reconstruction + terms.kl).item(), expected, rtol=1e-4)
    assert 0 < terms.kl.item() < len(columns) * np.log(mixture.PATTERN_COUNT)


def test_elbo_gradient_equals_the_log_likelihood_gradient():
    vae = mixture.MixtureVAE(torch.from_numpy(MASK), torch.Generator().manual_seed(0))
    rows = torch.from_numpy(make_brain()[MASK] / 1000).repeat(2, 1)
    rows[1, : rows.shape[1] // 2] = 0
    columns = torch.arange(0, rows.shape[1], 7).expand(2, -1)
    loss = vae(rows, None, torch.special.ndtri((columns + 0.5) / rows.shape[1])).sum()
    patches = vae._extract_patches(rows, columns).flatten(0, 1)
    components = torch.distributions.Normal(vae.patterns, vae._variance.sqrt())
    log_joint = components.log_prob(patches[patches.any(dim=1), None]).sum(dim=2)
    actual, expected = (
        torch.autograd.grad(value, list(vae.parameters()))
        for value in (loss, -log_joint.logsumexp(dim=1).sum())
    )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("blank_fraction", [0, 0.97, 1])
def test_skipping_blank_patches_does_not_change_the_latents(blank_fraction):
    vae = mixture.MixtureVAE(torch.from_numpy(MASK), torch.Generator().manual_seed(0))
    vae.neighbour.zero_()
    rng, shape = np.random.default_rng(0), (3, *MASK.shape)
    volumes = rng.normal(size=shape) * (rng.random(shape) >= blank_fraction) * MASK
    actual = vae.encode(torch.from_numpy(volumes[:, MASK]).float())
    voxels = np.argwhere(MASK)
    box = tuple(map(slice, voxels.min(0), voxels.max(0) + 1))
    log_joint = np.stack([compute_log_joint(vae, volume[box]) for volume in volumes])
    posterior = torch.from_numpy(softmax(log_joint, axis=-1)[:, ::2, ::2, ::2]).float()
    expected = vae._pool_regions(posterior).flatten(1, 3)[:, vae.regions].sqrt().flatten(1)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_latents_equal_the_pooled_posterior():
    volume = np.random.default_rng(0).uniform(0.2, 1.4, (7, 9, 11)).astype(np.float32)
    vae = mixture.MixtureVAE(torch.ones(volume.shape, dtype=bool))
    with torch.no_grad():
        blended = vae.encode(torch.from_numpy(volume).view(1, -1)).view(2, 3, 3, -1)
        vae.neighbour.zero_()
        sqrt_posterior = vae.encode(torch.from_numpy(volume).view(1, -1)).view(2, 3, 3, -1)
    edge_blend, inner_blend = np.array([1, 0.135]) / 1.135, np.array([0.135, 1, 0.135]) / 1.27
    expected = np.einsum("x,y,z,xyzk->k", edge_blend, inner_blend, inner_blend, sqrt_posterior)
    np.testing.assert_allclose(blended[0, 1, 1], expected, atol=1e-5)
    actual = sqrt_posterior.square()
    posterior = softmax(compute_log_joint(vae, volume), axis=-1)[::2, ::2, ::2]
    edge_weights, inner_weights = np.array([3, 3, 1]) / 7, np.array([1, 3, 3, 1]) / 8
    expected = np.einsum(
        "x,y,z,xyzk->k", edge_weights, inner_weights, inner_weights, posterior[:3, 1:5, 1:5]
    )
    np.testing.assert_allclose(actual[0, 1, 1], expected, atol=1e-4)


def test_texture_view_predicts_a_target_that_is_nonlinear_in_the_voxels(tmp_path, monkeypatch):
    rng, mask = np.random.default_rng(0), np.ones((20, 22, 18))
    widths = rng.uniform(0.4, 1.4, 40)
    fields = [gaussian_filter(rng.normal(size=mask.shape), width) for width in widths]
    scans = [mask * (1000 + 250 * field / field.std()) for field in fields]
    run = gv.run(
        make_cohort(tmp_path, scans, width=widths), tmp_path / "run", "width", settings=SETTINGS
    )
    assert run.recipe.model.views == ("mean", "texture")
    assert get_primary_row(run.scores, "width", "r2")["value"] > 0.5
    assert run.table("scores").query("model == 'voxels' and metric == 'r2'")["value"].item() < 0.1
    history = run.read_history().query("view == 'texture'")
    assert history["held_back_loss"].iloc[-1] < history["held_back_loss"].iloc[0]
