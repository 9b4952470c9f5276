# The public interface: `__init__.py` reads its names from here.

from .aggregation.compression import CompressedSumFactory as CompressedSumFactory
from .aggregation.private import build_private_aggregator as build_private_aggregator
from .aggregation.secure_sum import SecureFixedPointSumFactory as SecureFixedPointSumFactory
from .data.population import Population as Population
from .evaluation.prediction import predict as predict
from .exports.api import export as export
from .federation.entry import train as train
from .learning.algorithm import Algorithm as Algorithm
from .learning.builders import build_fadabound as build_fadabound
from .learning.builders import build_fadam as build_fadam
from .learning.builders import build_fedavg as build_fedavg
from .learning.client_work import build_client_work as build_client_work
from .learning.composer import build_learning_process as build_learning_process
from .optimizers.keras_adabound import AdaBound as AdaBound
from .optimizers.tff_adabound import build_adabound as build_adabound
from .participation.fleet import build_fleet as build_fleet
from .privacy.plan import PrivacyPlan as PrivacyPlan
from .runtime.local import set_local_execution_context as set_local_execution_context

__version__: str
