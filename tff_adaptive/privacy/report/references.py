"""The papers on which a guarantee rests."""

from tff_adaptive.privacy.plan import PrivacyPlan

REFERENCES = {
    "base": "McMahan, Ramage, Talwar and Zhang. Learning differentially private recurrent "
    "language models. ICLR 2018.",
    "dp_sgd": "Abadi et al. Deep learning with differential privacy. CCS 2016.",
    "pld": "Doroshenko, Ghazi, Kamath, Kumar and Manurangsi. Connect the dots: tighter discrete "
    "approximations of privacy loss distributions. PETS 2022.",
    "rdp": "Mironov. Rényi differential privacy. CSF 2017.",
    "sampled_rdp": "Mironov, Talwar and Zhang. Rényi differential privacy of the sampled Gaussian "
    "mechanism. 2019.",
    "fixed": "Wang, Balle and Kasiviswanathan. Subsampled Rényi differential privacy and "
    "analytical moments accountant. AISTATS 2019.",
    "adaptive": "Andrew, Thakkar, McMahan and Ramaswamy. Differentially private learning with "
    "adaptive clipping. NeurIPS 2021.",
    "skellam": "Agarwal, Kairouz and Liu. The Skellam mechanism for differentially private "
    "federated learning. NeurIPS 2021.",
    "any_mechanism": "Zhu and Wang. Poisson subsampled Rényi differential privacy. ICML 2019.",
    "masks": "Bonawitz et al. Practical secure aggregation for privacy-preserving machine "
    "learning. CCS 2017.",
    "sparse_masks": "Bell, Bonawitz, Gascón, Lepoint and Raykova. Secure single-server "
    "aggregation with (poly)logarithmic overhead. CCS 2020.",
    "symmetrised": "Dong, Roth and Su. Gaussian differential privacy. JRSS B 2022.",
    "banded": "Choquette-Choo et al. (Amplified) banded matrix factorization: a unified approach "
    "to private training. NeurIPS 2023.",
    "toeplitz": "McKenna. Scaling up the banded matrix factorization mechanism for differentially "
    "private ML. 2024.",
    "blt": "Dvijotham, McMahan, Pillutla, Steinke and Thakurta. Efficient and near-optimal noise "
    "generation for streaming differential privacy. 2024.",
    "blt_in_practice": "McMahan, Xu and Zhang. A hassle-free algorithm for private learning in "
    "practice: don't use tree aggregation, use BLTs. 2024.",
}


def cited(plan: PrivacyPlan) -> list[str]:
    amplified = plan.trust.cohorts_are_secret or any(s.sampling_rate < 1 for s in plan.silos)
    poisson, fixed = (
        amplified and plan.sampler.is_poisson,
        amplified and not plan.sampler.is_poisson,
    )
    skellam, rdp = plan.trust.noise_in_shares, plan.accountant_used == "rdp"
    wanted = {
        "base": not plan.silos,
        "dp_sgd": bool(plan.silos),
        "pld": amplified and not rdp,
        "rdp": rdp,
        "sampled_rdp": poisson and rdp and not skellam,
        "fixed": fixed and rdp,
        "symmetrised": fixed and not rdp,
        "adaptive": plan.clipping == "adaptive",
        **dict.fromkeys((*plan.sampler.references, *plan.noise.references), True),
        "any_mechanism": poisson and skellam,
        "masks": plan.secure_aggregation,
        "sparse_masks": plan.secure_aggregation,
    }
    return [REFERENCES[name] for name, used in wanted.items() if used]
