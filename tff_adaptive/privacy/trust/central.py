"""Central differential privacy: a trusted server adds the noise."""

from tff_adaptive.privacy import catalog
from tff_adaptive.privacy.mechanisms.base import Mechanism
from tff_adaptive.privacy.trust.base import Trust


class Central(Trust):
    """Only the server is in every round, so only here can the noise be correlated."""

    server_adds_noise = True
    who_adds_noise = "added by the server"
    method = "The server adds Gaussian noise to the sum, even in a round with no client."

    def mechanism_type(self) -> type[Mechanism]:
        return catalog.MECHANISMS[self.plan.mechanism].load()

    def adversary(self) -> str:
        return self._sees_the_models("add the noise")
