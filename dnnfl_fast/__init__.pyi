from . import adequacy as adequacy
from . import code as code
from . import evaluation as evaluation
from . import generate as generate
from . import mutation as mutation
from .api import collect as collect
from .api import localize as localize
from .api import repair as repair
from .data import ArrayFile as ArrayFile
from .data import ImageFolder as ImageFolder
from .data import Recipe as Recipe
from .diagnosis import Localization as Localization
from .errors import BackendError as BackendError
from .errors import DnnflError as DnnflError
from .errors import InputError as InputError
from .harness.inventory import layers as layers
from .models import load_model as load_model
from .oracles import Relation as Relation
from .repairs import Repair as Repair
from .spectra import Spectrum as Spectrum
from .spectra import Suspect as Suspect

__version__: str
