from . import plot as plot
from .cohort.cohort import Cohort as Cohort
from .cohort.cohort import read_cohort as read_cohort
from .diagnosis import doctor as doctor
from .errors import GpuvaeError as GpuvaeError
from .latents.encode import encode as encode
from .latents.latents import Latents as Latents
from .latents.latents import load_latents as load_latents
from .probes.probe import probe as probe
from .recipe import Recipe as Recipe
from .recipe import load_recipe as load_recipe
from .reporting.page import report as report
from .reporting.run import Run as Run
from .simulation import demo as demo
from .simulation import simulate as simulate
from .store.prepare import prepare as prepare
from .store.store import Store as Store
from .training.model import Model as Model
from .training.model import load_model as load_model
from .training.train import train as train
from .transformer import VAETransformer as VAETransformer
from .workflow.check import check as check
from .workflow.maps import contrast as contrast
from .workflow.predict import predict as predict
from .workflow.run import run as run
from .workflow.sweep import sweep as sweep

__version__: str
