"""The works that methods paragraphs cite."""

_REFERENCES = {
    "Geenjaar, 2021": "Geenjaar EPT (2021). Voxelwise rs-fMRI representation learning: a "
    "non-linear variational approach. MSc thesis, Delft University of Technology.",
    "Haufe et al., 2014": "Haufe S, Meinecke F, Görgen K, Dähne S, Haynes JD, Blankertz B, "
    "Bießmann F (2014). On the interpretation of weight vectors of linear models in multivariate "
    "neuroimaging. NeuroImage 87, 96-110. doi:10.1016/j.neuroimage.2013.10.067",
    "Holm, 1979": "Holm S (1979). A simple sequentially rejective multiple test procedure. "
    "Scandinavian Journal of Statistics 6(2).",
    "Kascenas et al., 2022": "Kascenas A, Pugeault N, O'Neil AQ (2022). Denoising autoencoders for "
    "unsupervised anomaly detection in brain MRI. Medical Imaging with Deep Learning, PMLR 172, "
    "653-664.",
    "Kingma and Welling, 2013": "Kingma DP, Welling M (2013). Auto-encoding variational Bayes. "
    "arXiv:1312.6114",
    "Marquand et al., 2016": "Marquand AF, Rezek I, Buitelaar J, Beckmann CF (2016). Understanding "
    "heterogeneity in clinical cohorts using normative models: beyond case-control studies. "
    "Biological Psychiatry 80(7), 552-561. doi:10.1016/j.biopsych.2015.12.023",
    "Thirion, 1998": "Thirion JP (1998). Image matching as a diffusion process: an analogy with "
    "Maxwell's demons. Medical Image Analysis 2(3), 243-260.",
    "Tipping and Bishop, 1999": "Tipping ME, Bishop CM (1999). Probabilistic principal component "
    "analysis. Journal of the Royal Statistical Society B 61(3), 611-622. "
    "doi:10.1111/1467-9868.00196",
    "Varoquaux et al., 2010": "Varoquaux G et al. (2010). Detection of brain "
    "functional-connectivity difference in post-stroke patients using group-level covariance "
    "modeling. MICCAI 2010, LNCS 6361, 200-208. doi:10.1007/978-3-642-15705-9_25",
    "Winkler et al., 2014": "Winkler AM, Ridgway GR, Webster MA, Smith SM, Nichols TE (2014). "
    "Permutation inference for the general linear model. NeuroImage 92, 381-397. "
    "doi:10.1016/j.neuroimage.2014.01.060",
}


def list_cited_references(text: str) -> list[str]:
    """Return the full reference of each work that `text` cites by author and year."""
    return [reference for key, reference in _REFERENCES.items() if key in text]
