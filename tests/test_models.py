"""Network architectures, the VAE loss and weight transfer, against reference implementations."""

import copy
import importlib.util
import math

import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.nn import functional as F

from benchmarks import plain_resnet
from gpuvae.networks import gaussian_vae
from gpuvae.networks.layers import SeededLinear, WeightNormLayer
from gpuvae.networks.linear import LinearArchitecture
from gpuvae.networks.optimizer import AdamW
from gpuvae.networks.patch import PatchArchitecture
from gpuvae.networks.resnet import ResNetArchitecture
from gpuvae.networks.upsampling import TrilinearUpsampler
from gpuvae.networks.weight_transfer import transfer_weights
from tests.support import SHARED, make_brain, needs_shared

VOXEL_MM = torch.full((3,), 3.0)


def build_vae(
    shape,
    architecture_class=PatchArchitecture,
    latent_dim=6,
    voxel_mm=VOXEL_MM,
    time_prior=False,
    learned_noise=True,
):
    torch.manual_seed(0)
    vae = gaussian_vae.GaussianVAE(
        architecture_class(torch.from_numpy(make_brain(shape) > 0), voxel_mm, latent_dim),
        time_prior,
        learned_noise,
    )
    with torch.no_grad():  # zero-initialised layers would hide errors in earlier layers
        for parameter in vae.parameters():
            parameter += 0.02 * torch.randn_like(parameter) * (not parameter.any())
    return vae


def make_inputs(vae, batch_size=3):
    """Return seeded (rows, time steps, noise) tensors for `vae`."""
    generator, architecture = torch.Generator().manual_seed(1), vae.architecture
    rows, noise = (
        torch.randn(batch_size, size, generator=generator)
        for size in (len(architecture.slots), vae.noise_dim)
    )
    return rows / 4, torch.arange(float(batch_size))[:, None], noise


def iterate_layer_pairs(reference, optimized):
    """Yield (reference layer, optimized layer, weight converter, vector converter) tuples."""

    def to_cell_major(tensor, axis):  # the reference's features are channel-major
        return tensor.unflatten(axis, (256, -1)).transpose(axis, axis + 1).flatten(axis, axis + 1)

    def make_kernel_converter(layer):
        transposed = isinstance(layer, nn.ConvTranspose3d)
        return lambda weight: (
            weight.transpose(0, 1).flip(2, 3, 4) if transposed else weight
        ).squeeze((2, 3, 4))

    blocks = [block for block in [*reference.encoder, *reference.decoder] if hasattr(block, "skip")]
    for reference_block, block in zip(
        blocks, [*optimized.encoder, *optimized.decoder[1::2]], strict=True
    ):
        for name in ("spatial", "pointwise", "skip"):
            yield (
                getattr(reference_block, name),
                getattr(block, name),
                make_kernel_converter(reference_block.skip),
                torch.flatten,
            )
    yield (
        reference.decoder[-1],
        optimized.to_voxels,
        make_kernel_converter(reference.decoder[-1]),
        torch.flatten,
    )
    for name in ("mean", "log_variance"):
        yield (
            getattr(reference, name),
            getattr(optimized, name),
            lambda weight: to_cell_major(weight, 1),
            torch.flatten,
        )
    yield (
        reference.decoder[0],
        optimized.from_latents,
        lambda weight: to_cell_major(weight, 0),
        lambda vector: to_cell_major(vector.flatten(), 0),
    )


def iterate_parameter_pairs(reference, optimized):
    """Yield (reference parameter, optimized parameter, layout converter) tuples."""
    for reference_layer, layer, convert_weight, convert_vector in iterate_layer_pairs(
        reference, optimized
    ):
        yield reference_layer.parametrizations.weight.original1, layer.direction, convert_weight
        yield reference_layer.parametrizations.weight.original0, layer.gain, convert_vector
        yield reference_layer.bias, layer.bias, convert_vector


def assert_parity(reference, grid, dtype, tolerance):
    """Assert that `ResNetArchitecture` matches `reference` in outputs, loss and gradients."""
    vae = gaussian_vae.GaussianVAE(
        ResNetArchitecture(torch.ones(grid, dtype=torch.bool), VOXEL_MM, 8), False, False
    ).to(dtype)
    pairs = list(iterate_parameter_pairs(reference.to(dtype), vae.architecture))
    assert len(pairs) == len(list(vae.parameters()))
    with torch.no_grad():
        for reference_parameter, parameter, convert in pairs:
            reference_parameter += 0.01 * torch.randn_like(reference_parameter)
            parameter.copy_(convert(reference_parameter))
    frames, latents = torch.rand(2, 1, *grid, dtype=dtype) / 4, torch.randn(2, 8, dtype=dtype)

    def assert_close(actual, expected):
        assert (actual - expected).abs().max() <= tolerance * expected.abs().max()

    with torch.no_grad():
        assert_close(vae.encode(frames.flatten(1)), reference.encode(frames)[0])
        assert_close(vae.decode(latents), reference.decode(latents).flatten(1))
    torch.manual_seed(5)
    expected = reference(frames)
    torch.manual_seed(5)
    actual = vae(frames.flatten(1), torch.zeros(2, 1), torch.randn(2, 8)).mean()
    assert_close(actual, expected)
    (actual + expected).backward()
    for reference_parameter, parameter, convert in pairs:
        # A one-dimensional weight-norm direction has zero gradient.
        if reference_parameter[0].numel() > 1 or reference_parameter.ndim == 1:
            assert_close(parameter.grad, convert(reference_parameter.grad))


@pytest.mark.parametrize("grid", [(32, 32, 32), (9, 37, 14), (31, 6, 33)])
def test_resnet_matches_plain_implementation_on_any_grid(grid):
    torch.manual_seed(0)
    assert_parity(plain_resnet.ThesisVAE(8, grid), grid, torch.float32, 2e-3)


@pytest.mark.parametrize(
    ("coarse_shape", "fine_shape"), [((3, 1, 4), (6, 2, 8)), ((4, 3, 2), (5, 3, 1))]
)
def test_folded_convolution_matches_upsampling_then_convolution(coarse_shape, fine_shape):
    torch.manual_seed(0)
    cells = torch.randn(2, 5, *coarse_shape, requires_grad=True)
    weight = torch.randn(3, 5, 3, 3, 3, requires_grad=True)
    reference = F.conv3d(F.interpolate(cells, scale_factor=2, mode="trilinear"), weight, padding=1)
    expected = reference[..., : fine_shape[0], : fine_shape[1], : fine_shape[2]].transpose(1, 2)
    actual = TrilinearUpsampler(coarse_shape, fine_shape).convolve(
        cells.transpose(1, 2).flatten(3).flatten(0, 1), weight
    )
    results = [
        (output, *torch.autograd.grad(output.sin().sum(), (cells, weight)))
        for output in (actual.view(expected.shape), expected)
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@needs_shared
def test_resnet_matches_thesis_reference_implementation():
    spec = importlib.util.spec_from_file_location("reference", SHARED / "reference/thesis_vae.py")
    spec.loader.exec_module(reference := importlib.util.module_from_spec(spec))
    torch.manual_seed(0)
    assert_parity(reference.ThesisVAE(8), reference.GRID, torch.float32, 2e-3)


@pytest.mark.parametrize("learned_noise", [True, False])
@pytest.mark.parametrize("time_prior", [True, False])
@pytest.mark.parametrize(
    ("architecture_class", "latent_dim"),
    [
        (PatchArchitecture, None),
        (PatchArchitecture, 6),
        (ResNetArchitecture, 6),
        (LinearArchitecture, 6),
    ],
)
def test_loss_and_gradients_match_torch_distributions(
    architecture_class, latent_dim, time_prior, learned_noise
):
    vae = build_vae(
        (12, 18, 9), architecture_class, latent_dim, VOXEL_MM, time_prior, learned_noise
    )
    rows, steps, noise = make_inputs(vae)
    mean, log_variance = vae.architecture.encode(vae.architecture.to_layout(rows))
    posterior = Normal(mean, (log_variance / 2).exp())
    prior_mean, prior_log_variance = vae.prior(steps) if time_prior else (0 * mean, 0 * mean)
    decoded = vae.decode(mean + noise * posterior.stddev)
    variance = (
        (decoded - rows).square().mean(1, keepdim=True) if learned_noise else torch.tensor(0.5)
    )
    expected = kl_divergence(posterior, Normal(prior_mean, (prior_log_variance / 2).exp())).sum(1)
    expected -= Normal(decoded, variance.sqrt()).log_prob(rows).sum(1)
    actual = vae(rows, steps, noise) + (
        0 if learned_noise else rows.shape[1] * math.log(math.pi) / 2
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0.02)
    actual_gradient, expected_gradient = (
        torch.cat([g.flatten() for g in torch.autograd.grad(loss.sum(), vae.parameters())])
        for loss in (actual, expected)
    )
    assert (actual_gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()


def test_loss_of_sampled_patches_averages_to_the_loss_of_all_patches():
    mask = torch.ones(30, 32, 31, dtype=torch.bool)  # 64 patches, some of them padded
    architecture = PatchArchitecture(mask, VOXEL_MM, None, torch.Generator().manual_seed(0))
    vae = gaussian_vae.GaussianVAE(architecture, time_prior=False, learned_noise=False)
    rows = torch.linspace(-1, 3, mask.numel())[None]
    noise = torch.zeros(2, vae.noise_dim)
    noise[:, -32:] = torch.tensor([[-1.0], [1.0]])  # the first and second patch of each pair
    actual = vae.compute_loss_terms(rows.expand(2, -1), None, noise)
    mean, log_variance = architecture.encode(architecture.to_layout(rows))
    kl = kl_divergence(Normal(mean, (log_variance / 2).exp()), Normal(0, 1))
    assert actual.kl[0] != actual.kl[1]
    torch.testing.assert_close(actual.kl.mean(), kl.sum())
    torch.testing.assert_close(
        actual.reconstruction.mean(), (vae.decode(mean) - rows).square().sum()
    )


def test_time_prior_depends_on_the_time_step():
    mean, log_variance = build_vae((8, 8, 8), time_prior=True).prior(
        torch.tensor([[0.0], [1], [0]])
    )
    assert torch.equal(mean[0], mean[2])
    assert not torch.equal(mean[0], mean[1])
    assert not torch.equal(log_variance[0], log_variance[1])


@pytest.mark.parametrize("shape", [(53, 20, 12), (16, 33, 9), (27, 32, 26), (6, 10, 10)])
@pytest.mark.parametrize(
    ("architecture_class", "latent_dim"),
    [
        (PatchArchitecture, None),
        (PatchArchitecture, 6),
        (ResNetArchitecture, 6),
        (LinearArchitecture, 6),
    ],
)
def test_bfloat16_gradients_approximate_float32(architecture_class, latent_dim, shape):
    float32_vae = build_vae(shape, architecture_class, latent_dim)
    bfloat16_vae = copy.deepcopy(float32_vae)
    float32_vae(*make_inputs(float32_vae, 2)).sum().backward()
    with torch.autocast("cpu", torch.bfloat16):
        loss = bfloat16_vae(*make_inputs(float32_vae, 2)).sum()
    loss.backward()
    for (name, expected), actual in zip(
        float32_vae.named_parameters(), bfloat16_vae.parameters(), strict=True
    ):
        if expected.ndim > 1 and expected[0].numel() > 1:
            assert (expected.grad - actual.grad).norm() < 0.15 * expected.grad.norm(), name


@pytest.mark.parametrize(
    "architecture_class", [PatchArchitecture, ResNetArchitecture, LinearArchitecture]
)
def test_loss_requires_no_device_to_host_transfer(architecture_class):
    vae = build_vae((12, 18, 9), architecture_class, time_prior=True)
    tensors = [tensor.to("meta") for tensor in make_inputs(vae)]
    vae.prior = None  # autocast, which the prior disables, does not support the meta device
    vae.to("meta")(*tensors).sum().backward()
    assert all(parameter.grad.is_meta for parameter in vae.parameters())


def test_seeded_linear_matches_torch_initialisation():
    actual = SeededLinear(27, 5, torch.Generator().manual_seed(3))
    torch.manual_seed(3)
    torch.testing.assert_close(actual.state_dict(), nn.Linear(27, 5).state_dict())


def test_optimizer_matches_torch_adamw():
    layers = [SeededLinear(7, 5, torch.Generator().manual_seed(0)) for _ in range(2)]
    optimizers = [
        optimizer_class(layer.parameters(), 0.1, betas=(0.8, 0.9), weight_decay=0.3)
        for optimizer_class, layer in zip((AdamW, torch.optim.AdamW), layers, strict=True)
    ]
    for layer, optimizer in zip(layers, optimizers, strict=True):
        for step_index in range(6):
            optimizer.zero_grad()
            # The bias has no gradient in every second step.
            (layer(torch.eye(7)) if step_index % 2 else layer.weight).sin().sum().backward()
            optimizer.step()
    torch.testing.assert_close(layers[0].state_dict(), layers[1].state_dict())


def test_layers_use_he_initialisation():
    assert WeightNormLayer(64, 200, (3, 3, 3)).weight.std().item() == pytest.approx(
        (2 / (64 * 27)) ** 0.5, rel=0.02
    )


@pytest.mark.parametrize(
    "architecture_class", [PatchArchitecture, ResNetArchitecture, LinearArchitecture]
)
def test_transfer_to_the_same_grid_copies_weights_exactly(architecture_class):
    source, target = (
        build_vae((40, 18, 9), architecture_class),
        build_vae((40, 18, 9), architecture_class),
    )
    for parameter in target.parameters():
        nn.init.zeros_(parameter)
    transfer_weights(source, target)
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_transfer_to_a_coarser_grid_preserves_latents_of_a_smooth_image():
    def encode_ramp(size, source_vae=None):
        vae = gaussian_vae.GaussianVAE(
            PatchArchitecture(torch.ones((size,) * 3, dtype=torch.bool), VOXEL_MM * 16 / size, 6),
            False,
            True,
        )
        transfer_weights(source_vae or vae, vae)
        ramp = ((torch.arange(size) + 0.5) / size)[:, None, None].expand(size, size, size)
        return vae, vae.encode(ramp.reshape(1, -1))

    torch.manual_seed(0)
    fine_vae, expected = encode_ramp(16)
    torch.testing.assert_close(
        encode_ramp(8, fine_vae)[1], expected, rtol=0, atol=0.1 * expected.abs().max().item()
    )
